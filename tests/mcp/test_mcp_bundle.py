"""A bundle's tools over MCP, with the official SDK's client in both eras."""

import asyncio
import json
import os
import signal

import psutil
import pytest
from mcp import types
from mcp_http import PATIENT
from mcp_rig import Lines, both_eras, connect, eventually, texts
from rig import alive, until, version

APP = """
@plugin.tool
def greet(name: str) -> str:
    '''Say hello.'''
    print("this must not reach the protocol")
    return f"Hello, {name}"
@plugin.tool
def odd(): return {"nan": float("nan"), "raw": b"x", 1: None}
@plugin.tool
def counts(ctx: Context): ctx.progress("one"); ctx.progress({"progress": 5, "total": 5})
@plugin.tool
def asks(ctx: Context): ctx.ask("Sure?"); return version()
@plugin.tool
def waits(ctx: Context):
    note("waiting")
    try: gate("go", ctx.sleep)
    finally: note(ctx.reason)
    return version()
@plugin.tool
def dies(): os._exit(1)
"""
EXTRA = "@plugin.tool\ndef extra(): return 'new'\n"


@both_eras
def test_tools_results_errors_and_progress(rig, mode):
    rig.plugin("app", version(1, APP))
    seen = []

    async def progress(*update):
        seen.append(update)

    async def use():
        async with connect(rig, "plugins", mode=mode) as client:
            assert (client.protocol_version == "2026-07-28") == (mode == "auto")
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert {"genswap_status", "genswap_reload"} < tools.keys()
            assert tools["app_greet"].description == "Say hello."
            assert await texts(client, "app_greet", {"name": "Ada"}) == ["Hello, Ada"]
            odd = await client.call_tool("app_odd")
            expected = {"nan": None, "raw": "eA==", "1": None}
            assert json.loads(odd.content[0].text) == odd.structured_content == expected
            for tool, said in (
                ("app_greet", "'name'"),
                ("app_dies", "CRASHED"),
                ("app_gret", "app_greet"),
            ):
                failed = await client.call_tool(tool)
                assert failed.is_error and said in failed.content[0].text
            await client.call_tool("app_counts", progress_callback=progress)
            await eventually(lambda: asyncio.sleep(0, seen), lambda seen: len(seen) == 2)
            assert seen == [(1, None, "one"), (5, 5, None)]
            assert "DECLINED" in (await texts(client, "app_asks"))[0]  # It cannot be asked.

    asyncio.run(use())


@both_eras
def test_an_open_ask_and_a_running_call_finish_on_their_own_generation(rig, mode):
    rig.plugin("app", version(1, APP))

    async def use():
        async def elicit(context, params):
            assert params.message == "Sure?"
            if rig.notes() != ["waiting"]:
                return types.ElicitResult(action="decline")
            rig.plugin("app", version(2, APP))
            await eventually(lambda: texts(client, "app_version"), ["2"].__eq__)
            return types.ElicitResult(action="accept", content={})

        async with connect(
            rig, "plugins", "--watch", mode=mode, elicitation_callback=elicit
        ) as client:
            running = asyncio.ensure_future(texts(client, "app_waits"))
            await asyncio.to_thread(rig.noted, "waiting")
            assert await texts(client, "app_asks") == ["1"]
            rig.open("go")
            assert await running == ["1"]
            assert "DECLINED" in (await texts(client, "app_asks"))[0]
            (rig.folder / "go").unlink()
            cancelled = asyncio.ensure_future(texts(client, "app_waits"))
            await asyncio.to_thread(rig.noted, "waiting", 2)
            cancelled.cancel()
            await asyncio.to_thread(rig.noted, "user")

    asyncio.run(use())


def test_a_stateless_client_hears_of_a_new_tool_on_its_listen(rig):
    rig.plugin("app", version(1))

    async def use():
        async with (
            connect(rig, "--watch", "plugins") as client,
            client.listen(tools_list_changed=True) as events,
        ):
            rig.plugin("app", version(1, EXTRA))
            await anext(aiter(events))
            assert await texts(client, "app_extra") == ["new"]

    asyncio.run(use())


def test_the_agent_learns_of_a_rejected_edit_until_it_is_mended(rig):
    rig.plugin("app", "def broken(:")
    with Lines(rig, "plugins", "--watch") as front:
        assert "SyntaxError" in front.call("genswap_status")["content"][-1]["text"]
        for good in (version(1), version(1), version(2)):  # Undoing the edit mends it too.
            rig.plugin("app", good)
            until(lambda: len(front.call("app_version")["content"]) == 1)
            rig.plugin("app", "1 / 0")
            first, notice = until(lambda: (c := front.call("app_version")["content"])[1:] and c)
            live = front.call("genswap_status")["structuredContent"]["generation"]
            assert first["text"] in good
            assert all(
                part in notice["text"] for part in ("app.py", "line 10", "ZeroDivision", live)
            )
        assert "ZeroDivisionError" in front.call("genswap_reload")["content"][0]["text"]


def test_a_change_is_announced_only_if_real_and_reload_waits_for_the_new_list(rig):
    rig.plugin("app", version(1))
    with Lines(rig, "plugins", program=PATIENT) as front:
        assert front.hello["capabilities"]["tools"]["listChanged"] is True
        front.ask("tools/list")
        rig.plugin("app", version(2))
        assert front.call("genswap_reload")["structuredContent"]["started"] == ["app"]
        assert front.others == []
        rig.plugin("app", version(2, EXTRA))
        front.send(id="reload", method="tools/call", params={"name": "genswap_reload"})
        front.expect(lambda message: message.get("method") == "notifications/tools/list_changed")
        front.ask("tools/list")
        assert front.others == []
        report = front.expect(lambda message: message.get("id") == "reload")["result"]
        assert report["structuredContent"]["tools_added"] == ["app_extra"]


@pytest.fixture(scope="module")
def front(shared_rig):
    shared_rig.plugin("a", "@plugin.tool\ndef b_c(): ...")
    shared_rig.plugin("a_b", "@plugin.tool\ndef c(): ...")
    shared_rig.plugin("2é" + "x" * 40, version(1))
    shared_rig.plugin("app", version(1))
    with Lines(shared_rig, "plugins", "--no-admin-tools") as front:
        yield front


def test_names_are_made_safe_and_collisions_are_refused(shared_rig, front):
    names = {tool["name"] for tool in front.ask("tools/list")["result"]["tools"]}
    long = f"t2_{'x' * 40}_version"
    assert names == {long, "app_version"}
    assert "a.b_c is not offered" in front.call(long)["content"][-1]["text"]
    assert "over 40 characters" in shared_rig.stderr()


def test_odd_lines_get_errors_and_the_front_goes_on(front):
    huge = b'{"jsonrpc":"2.0","id":9,"method":"ping","params":{"x":"%s"}}' % (b"x" * 61 * 2**20)
    odd = [b"hello", b"\xff", b"[]", b"5", b'{"id":1,"method":5}', b"[" * 100_000, huge]
    for line in odd:
        front.write(line)
        error = front.expect(lambda message: "error" in message)
        assert error["error"]["code"] in (-32700, -32600)
    assert (error["id"], "60 MiB" in error["error"]["message"]) == (9, True)
    assert front.ask("no/such")["error"]["code"] == -32601
    assert front.ask("tools/call")["error"]["code"] == -32602
    assert front.call("app_version", surrogate="\ud800")["isError"]
    assert front.call("app_version")["content"][0]["text"] == "1"


def test_copies_share_a_folder_can_be_reached_and_leave_nothing(rig):
    rig.plugin("app", version(1, APP))
    with Lines(rig, "plugins") as first:
        rig.plugin("app", version(2, APP))
        first.call("genswap_reload")
        rig.cli("rollback", state=False)
        assert first.call("app_version")["content"][0]["text"] == "1"
        os.kill(rig.json("status", state=False)["pid"], signal.SIGKILL)
        until(lambda: first.call("app_version")["content"][0]["text"] == "2")
        with Lines(rig, "plugins") as second:
            assert rig.cli("status", state=False, code=2).stderr.count("--state .genswap/mcp-") == 2
            second.send(id=1, method="tools/call", params={"name": "app_waits"})
            rig.noted("waiting")
            family = [child.pid for child in psutil.Process(second.process.pid).children(True)]
        assert not any(map(alive, family))


def test_an_attached_front_outlasts_the_supervisors_restarts(rig):
    rig.serve(app=version(1))
    with Lines(rig, "--state", "state") as front:
        rig.kill()
        assert "SUPERVISOR_UNAVAILABLE" in front.call("app_version")["content"][0]["text"]
        rig.serve(app=version(1, EXTRA))
        front.expect(lambda message: message.get("method") == "notifications/tools/list_changed")
        assert front.call("app_extra")["content"][0]["text"] == "new"
    assert rig.process.poll() is None
