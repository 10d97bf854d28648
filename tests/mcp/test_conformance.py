"""The official conformance suite, through `--http` and against the same server's own HTTP.

Its version is pinned to the last that runs on Node 20.
"""

import json
import re
import subprocess

import pytest
from mcp_http import Served
from rig import REPO

pytestmark = pytest.mark.interop
SUITE = REPO / "tests/interop/node_modules/.bin/conformance"
SERVER = ("node", REPO / "tests/interop/conformant.mjs")


def checks(url, folder):
    """The status of each check, by its scenario and its ID."""
    command = [SUITE, "server", "--url", url, "--suite", "all", "--output-dir", folder]
    subprocess.run(command, cwd=folder.parent, stdout=subprocess.DEVNULL, timeout=240)
    return {
        (re.sub(r"-\d{4}-.*", "", path.parent.name), check["id"]): check["status"]
        for path in folder.glob("*/checks.json")
        for check in json.loads(path.read_text())
        if check["status"] != "INFO"
    }


def test_no_check_is_lost(rig):
    with subprocess.Popen([*SERVER, "http"], stdout=subprocess.PIPE, text=True) as server:
        try:
            direct = checks(server.stdout.readline().strip(), rig.folder / "direct")
        finally:
            server.kill()
    statuses = list(direct.values())
    assert statuses.count("SUCCESS") >= 40 and "FAILURE" not in statuses, direct
    assert checks(Served(rig, "--", *SERVER, "stdio").url, rig.folder / "wrapped") == direct
