"""Whole programs: recorded histories, the manual's, the example, and those without Temporal."""

import re
import shutil
import subprocess
import sys

import pytest
from fleet_rig import ENVIRONMENT
from rig import REPO, version

HISTORIES = sorted((REPO / "tests/fixtures/histories").glob("*.json"))
REPLAY = """
import asyncio, sys
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from fleet_workflows import Agent
from genswap._temporal import scheduling, workflows

if "--changed" in sys.argv:
    scheduling.contract.CHECK = "another.step"
history = WorkflowHistory.from_json("recorded", open(sys.argv[1]).read())
asyncio.run(Replayer(workflows=[Agent, workflows.CallWorkflow]).replay_workflow(history))
assert "zmq" not in sys.modules
"""
RUN_WELCOME = """
import asyncio
from temporalio.client import Client
from temporalio.worker import Worker
from welcome import Welcome

async def main():
    client, queue = await Client.connect("localhost:7233"), "tools" + "-own"
    async with Worker(client, task_queue=queue, workflows=[Welcome]):
        print(await client.execute_workflow(Welcome.run, "Ada", id=queue, task_queue=queue))

asyncio.run(main())
"""


def python(*words, folder):
    command = [sys.executable, *words]
    return subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=200
    )


def replay(*words):
    """In a new process, where nothing has been used outside the sandbox, as in a user's worker."""
    return python("-c", REPLAY, *words, folder=REPO / "tests/support")


@pytest.mark.parametrize("path", HISTORIES, ids=lambda path: path.stem)
def test_a_recorded_history_replays(path):
    done = replay(path)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_changed_step_does_not_replay():
    done = replay(REPO / "tests/fixtures/histories/endings-1.json", "--changed")
    assert done.returncode and "Nondeterminism" in done.stderr


@pytest.mark.anyio
async def test_the_manuals_examples(fleet):
    def here(code):
        return code.replace("localhost:7233", fleet.address).replace('"tools"', repr(fleet.queue))

    program, workflow = re.findall(
        r"```python\n(.*?)```", (REPO / "docs/fleet.md").read_text(), re.S
    )
    shutil.copytree(REPO / "examples/plugins", fleet.bundle, dirs_exist_ok=True)
    fleet.add()
    fleet.file("welcome.py", here(workflow), fleet.folder)
    for code in (program, RUN_WELCOME):
        done = python("-c", here(code), folder=fleet.folder)
        assert (done.stdout, done.returncode) == ("Hello, Ada\n", 0), done.stderr


def test_the_example(needs_server, tmp_path):
    done = python(REPO / "examples/fleet.py", folder=tmp_path)
    assert done.returncode == 0, done
    assert "from version 2" in done.stdout and "PLUGIN_BUNDLE_STALE" in done.stdout
    [pages] = re.findall(r"written on (.*)\.", done.stdout)
    assert len(pages.split(", ")) == 6 and len(set(pages.split(", "))) == 2


def test_without_the_extra_all_else_works_and_the_errors_name_it(rig):
    hidden = "import sys; sys.modules['temporalio'] = None; "
    command = f"{hidden}from genswap._cli import main; main()"
    rig.plugin("app", version(1))
    rig.start(program=[sys.executable, "-c", command])
    assert "temporal" in python("-c", command, "--help", folder=rig.folder).stdout
    assert python("-c", command, "deploy", "plugins", "--state=state", folder=rig.folder).stdout
    for words in ((command, "temporal", "--queue=tools"), (f"{hidden}import genswap.temporal",)):
        done = python("-c", *words, folder=rig.folder)
        assert done.returncode == 1 and "extra `temporal`" in done.stderr
