"""Real libraries give the same result in a script, in a cold plugin and after each warm swap.

Each file in `uses/` is a small program with a function `use`, which may be async. What it returns
under the key `fresh` is drawn at random, and must differ in every process. All else must be equal.
Each is run with no sandbox, and under the strictest table with only what it plainly needs.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from mock_server import serving, serving_grpc
from rig import alive, until
from sandboxed import needs_sandbox

pytestmark = pytest.mark.ecosystem
USES = sorted(Path(__file__).parent.glob("uses/*.py"))
SWAPS = 3

AS_SCRIPT = """
if __name__ == "__main__":
    import asyncio, inspect, json, pathlib
    result = asyncio.run(use()) if inspect.iscoroutinefunction(use) else use()
    pathlib.Path("result.json").write_text(json.dumps(result, default=lambda it: it.tolist()))
"""
AS_PLUGIN = """
from genswap import Plugin
plugin = Plugin()
plugin.tool(use)
# Edit {}
"""
NEEDS = {
    **dict.fromkeys(["with_joblib", "with_loguru"], 'write = ["/dev/shm"]'),  # For their locks.
    **dict.fromkeys(["with_anyio", "with_uvloop"], 'run = ["echo"]'),
}
TROUBLE = (
    "cleanup_failed",
    "deploy_warning",
    "sandbox_breach",
    "drain_budget_exceeded",
    "worker_crashed",
)


@pytest.fixture(scope="module")
def mocks():
    with serving() as url, serving_grpc() as address:
        yield {"MOCK_URL": url, "MOCK_GRPC": address}


def sandbox_for(path, mocks):
    source = path.read_text()
    used = [name for name in mocks if name in source.upper()]
    ports = [int(mocks[name].rpartition(":")[2]) for name in used if name in source]
    return f"[plugins.app.sandbox]\nenv = {used}\nconnect = {ports}\n{NEEDS.get(path.stem, '')}"


@pytest.mark.parametrize(
    "is_confined", [False, pytest.param(True, marks=needs_sandbox)], ids=["free", "confined"]
)
@pytest.mark.parametrize("path", USES, ids=lambda path: path.stem.removeprefix("with_"))
def test_a_library_cannot_tell_a_plugin_from_a_script(rig, mocks, path, is_confined):
    if is_confined and path.stem == "with_grpcio":
        pytest.skip("it is a server too, and no sandbox lets a plugin listen")
    source, sandbox = path.read_text(), sandbox_for(path, mocks) if is_confined else ""
    # Each library begins with no cache, as in a new container, and reaches only the mock.
    env = {**mocks, "XDG_CACHE_HOME": str(rig.folder / "cache"), "no_proxy": "*"}
    rig.config(f"start_timeout = 120\ndrain_budget = 30\n{sandbox}")
    rig.file("app.py", source + AS_PLUGIN.format(0))
    client = rig.start(env=env)
    results = {"the first worker": client.call("app.use")}
    for number in range(1, SWAPS + 1):
        pid = rig.pid("app")
        until(lambda: rig.titled("spare"), "a spare is ready")
        rig.file("app.py", source + AS_PLUGIN.format(number))
        rig.deploy()
        until(lambda pid=pid: not alive(pid), "the old worker has exited")
        results[f"swap {number}"] = client.call("app.use")
    rig.config(f"start_timeout = 120\ndrain_budget = 30\n[plugins.app]\npreload = false\n{sandbox}")
    rig.deploy()
    results["a cold start"] = client.call("app.use")
    rig.stop()

    script = rig.file("script.py", source + AS_SCRIPT, rig.folder)
    subprocess.run([sys.executable, script], cwd=rig.folder, env=os.environ | env, check=True)
    expected = json.loads((rig.folder / "result.json").read_text())
    draws = [each.pop("fresh", []) for each in (expected, *results.values())]
    assert results == dict.fromkeys(results, expected)
    assert all(len(set(each)) == len(draws) for each in zip(*draws, strict=True))
    trouble = [each for each in rig.log() if each["event"] in TROUBLE]
    assert [each for each in trouble if "ms to import" not in str(each)] == []
    assert [each for each in rig.log("output") if "Traceback" in each["text"]] == []
