"""MCP tasks of a wrapped server, through swaps, crashes and several clients."""

import asyncio
import contextlib
import json
import os
import pathlib
import subprocess
import sys

import mcp_puppet
import pytest
from commands import GENSWAP
from mcp_http import Served, Session
from mcp_rig import Lines
from rig import PATIENCE, REPO, Rig, alive, until

from genswap import AsyncClient, OverloadedError
from genswap._mcp.wrapped_backend import WrappedBackend
from genswap._mcp.wrapping import task_table
from genswap.protocol.bundle.config import WRAPPED
from genswap.worker.mcp.jsonrpc import META, STATELESS_VERSION

PUPPET = [sys.executable, "-S", mcp_puppet.__file__]
SOURCE = pathlib.Path(mcp_puppet.__file__).read_text()
RELATED = META + "related-task"
# It speaks only 2026-07-28, where the server chooses to make a task and `tasks/get` has the result.
STATELESS_SERVER = """
import json, os, sys
task = {"taskId": "1", "status": "working", "ttlMs": None, "pid": os.getpid()}
offer = {"tools": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}
for line in sys.stdin:
    message = json.loads(line)
    if message["method"] == "tasks/update":
        task |= {"status": "completed", "result": message["params"]["inputResponses"]}
    result = {
        "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": offer},
        "tools/call": {**task, "resultType": "task"},
        "tasks/get": task,
    }.get(message["method"], {})
    reply = {"error": {"code": -32601}} if message["method"] == "initialize" else {"result": result}
    if "id" in message and message["method"] != "subscriptions/listen":
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
"""


def make(front, ttl=None, arguments=None, **more):
    made = front.ask("tools/call", name="do", arguments=arguments or {}, task={"ttl": ttl}, **more)
    return made["result"]["task"]


def swap(front):
    assert front.call("genswap_reload")["structuredContent"]["started"]


def about(front, method, task):
    response = front.ask(f"tasks/{method}", taskId=task["taskId"])
    return response.get("result") or response["error"]["message"]


def told(front, method, accept=lambda params: True):
    return front.expect(lambda each: each.get("method") == method and accept(each["params"]))


@pytest.fixture(scope="module")
def watching(shared_rig):
    shared_rig.file("server.py", SOURCE, shared_rig.folder)
    words = ("--watch", "server.py", "--watch", "helper", "--", sys.executable, "-S", "server.py")
    with Lines(shared_rig, *words, shakes_hands=False) as front:
        yield front


@pytest.fixture
def front(shared_rig, watching):
    """The puppet, for tests that do not mind the tasks of others. One may have changed the era."""
    shared_rig.file("server.py", SOURCE, shared_rig.folder)
    watching.shake_hands({"elicitation": {}})
    watching.others.clear()
    return watching


@pytest.fixture(scope="module")
def exclusive(tmp_path_factory):
    with (
        contextlib.closing(Rig(tmp_path_factory.mktemp("exclusive"))) as rig,
        Lines(rig, "--exclusive", "--", *PUPPET) as front,
    ):
        yield front


def test_each_task_is_answered_by_its_own_process_which_ends_when_it_is_done_with(rig):
    with Lines(rig, "--", *PUPPET) as front:
        first, second = make(front), make(front, 600_000)
        swap(front)
        twin = make(front)  # The new process calls this one "1" too.
        swap(front)
        tasks = [first, second, twin]
        assert first["taskId"] == "1" and len({each["taskId"] for each in tasks}) == 3
        assert [about(front, "get", each) for each in tasks] == tasks
        assert front.ask("tasks/list")["result"] == {"tasks": tasks}
        for each in tasks:
            told(front, "notifications/tasks/status", each.__eq__)

        result = about(front, "result", twin)
        assert (result["pid"], result["_meta"][RELATED]["taskId"]) == (twin["pid"], twin["taskId"])
        until(lambda: not alive(twin["pid"]))
        assert about(front, "result", first)["pid"] == first["pid"]
        cancelled = about(front, "cancel", second)
        until(lambda: not alive(first["pid"]))
        assert about(front, "get", second) == cancelled == second | {"status": "cancelled"}

        make(front)
        assert all("has ended" in about(front, "get", each) for each in (first, twin))


def test_the_result_of_a_task_says_so_if_old_code_made_it_after_a_broken_edit(shared_rig, front):
    shared_rig.file("server.py", "undefined", shared_rig.folder)
    task = make(front)
    shared_rig.file("server.py", f"{SOURCE}# Mended.", shared_rig.folder)
    (notice,) = about(front, "result", task)["content"]
    assert "the old code" in notice["text"] and "NameError" in notice["text"]


def test_undoing_an_edit_does_not_bring_back_the_process_that_a_task_keeps(shared_rig, front):
    shared_rig.file("helper", "one", shared_rig.folder)
    pids = {make(front)["pid"]}
    for text in ("two", "one"):
        shared_rig.file("helper", text, shared_rig.folder)
        pids.add(front.call("do")["pid"])
    assert len(pids) == 3


def test_a_task_keeps_its_process_only_for_its_ttl(front):
    swap(front)  # No other test's task may keep the process.
    task = make(front, 300)
    swap(front)
    until(lambda: not alive(task["pid"]))
    assert "has ended" in about(front, "get", task)


def test_an_old_tasks_progress_and_question_reach_the_client_under_its_own_id(front):
    make(front)
    swap(front)
    task = make(front, arguments={"asks": True}, _meta={"progressToken": "mine"})
    related = {"_meta": {RELATED: {"taskId": task["taskId"]}}}
    swap(front)
    about(front, "get", task)  # The server now asks, with no call to carry the question.
    progress = told(front, "notifications/progress")["params"]
    assert progress == {"progressToken": "mine", "progress": 1, **related}
    front.send(id="fetch", method="tasks/result", params={"taskId": task["taskId"]})
    question = told(front, "elicitation/create")
    assert question["params"] == {"message": "Name?", **related}
    front.send(id=question["id"], result={"action": "accept", **related})
    answer = front.expect(lambda each: each.get("id") == "fetch")["result"]["answer"]
    assert answer == {"action": "accept", "_meta": {RELATED: {"taskId": "1"}}}


@pytest.mark.parametrize("ending", ["crash", "handover"])
def test_a_task_whose_process_is_gone_is_never_answered_with_its_twin(exclusive, ending):
    front = exclusive
    swap(front)  # The new process counts from "1" again.
    lost = make(front)
    if ending == "crash":
        os.kill(lost["pid"], 9)
        until(lambda: front.call("do").get("pid"))
    else:
        swap(front)
    twin = make(front)
    assert "has ended" in about(front, "cancel", lost)
    assert front.ask("tasks/list")["result"] == {"tasks": [twin]}


def test_a_task_of_the_stateless_era_outlives_a_swap(shared_rig, front):
    shared_rig.file("server.py", STATELESS_SERVER, shared_rig.folder)
    swap(front)
    offer = {"extensions": {META + "tasks": {}}}
    meta = {META + "protocolVersion": STATELESS_VERSION, META + "clientCapabilities": offer}

    def ask(method, **params):
        return front.ask(method, _meta=meta, **params)["result"]

    old = ask("tools/call", name="any")
    swap(front)
    new = ask("tools/call", name="any")
    ask("tasks/update", taskId=old["taskId"], inputResponses={"name": "Ada"})
    assert ask("tasks/get", taskId=new["taskId"])["status"] == "working"
    assert ask("tasks/get", taskId=old["taskId"])["result"] == {"name": "Ada"}
    until(lambda: not alive(old["pid"]))


def test_a_client_has_only_its_own_tasks_and_they_keep_no_process_once_it_leaves(rig):
    served = Served(rig, "--", *PUPPET)
    ada, bob = Session(served), Session(served)

    def ask(session, method, **params):
        response = session.start(method, **params).last()
        return response.get("result") or response["error"]["message"]

    with contextlib.closing(bob.news()) as news:
        hers, his = (
            ask(each, "tools/call", name="do", arguments={}, task={})["task"] for each in (ada, bob)
        )
        assert news.next()["params"] == his
    assert not bob.call("genswap_reload").last()["result"].get("isError")
    assert ask(bob, "tasks/list") == {"tasks": [his]}
    for method in ("tasks/get", "tasks/result", "tasks/cancel"):
        assert "no task" in ask(bob, method, taskId=hers["taskId"])
    bob.end()
    assert ask(ada, "tasks/get", taskId=hers["taskId"]) == hers
    ada.end()
    until(lambda: not alive(hers["pid"]))


def backend_on(rig, settings=""):
    """The backend by itself, on the rig's supervisor."""
    rig.config(f"[plugins.server]\ncommand = {PUPPET}\nconfig.'{WRAPPED}' = 'yes'\n{settings}")
    client = AsyncClient(rig.state)
    backend = WrappedBackend(client, str(rig.state))
    backend.restore()
    rig.start()
    return client, backend


async def made_by(backend):
    call = await backend.start("tools/call", {"name": "do", "arguments": {}, "task": {}}, "ada")
    return (await backend.result(call))["task"]


def test_a_task_that_is_asked_for_during_a_handover_is_made_by_the_new_process(rig):
    client, backend = backend_on(rig, "exclusive = true\nhandover_timeout = 100")

    async def use():
        async with client:
            old = await made_by(backend)
            params = {"name": "do", "arguments": {"held_as": "busy"}}
            busy = await backend.start("tools/call", params, "ada")
            deploy = asyncio.ensure_future(client.deploy(rig.bundle))
            making = asyncio.ensure_future(made_by(backend))
            while not (await client.status()).plugins["server"].queued:
                if making.done():  # The handover had not begun.
                    making = asyncio.ensure_future(made_by(backend))
            await busy.cancel()
            await deploy
            assert (await making)["pid"] != old["pid"]

    rig.file("helper.txt", "An edit.")
    asyncio.run(asyncio.wait_for(use(), PATIENCE))


def test_old_processes_and_open_tasks_are_bounded(rig, monkeypatch):
    monkeypatch.setattr(task_table, "MOST_PROCESSES", 2)
    monkeypatch.setattr(task_table, "MOST_TASKS", 3)
    client, backend = backend_on(rig)

    async def use():
        async with client:
            tasks = []
            for _ in range(3):
                tasks.append(await made_by(backend))
                await client.deploy(rig.bundle, force=True)
            await asyncio.to_thread(until, lambda: not alive(tasks[0]["pid"]))
            tasks += [await made_by(backend), await made_by(backend)]
            assert await backend.start("tasks/list", {}, "ada") == {"tasks": tasks[2:]}
            with pytest.raises(OverloadedError, match="not been fetched"):
                await made_by(backend)

    asyncio.run(use())


@pytest.mark.interop
def test_the_typescript_client_sees_a_task_of_server_everything_through_swaps(rig):
    interop = REPO / "tests/interop"
    server = [interop / "node_modules/.bin/mcp-server-everything", "stdio"]
    command = ["node", interop / "task.mjs", *GENSWAP, "mcp", "--", *server]
    seen = json.loads(subprocess.check_output(command, cwd=rig.folder, timeout=100))
    assert seen["listed"] and "input_required" in seen["statuses"]
    assert "python (snake)" in seen["result"]["content"][0]["text"]
