"""Small points of the specification, on stdio. Each holds over HTTP too, where the front is one."""

import json
import sys

import pytest
from mcp_http import META, envelope, with_constants
from mcp_rig import Lines
from rig import REPO, until

ECHO = ("--", sys.executable, "-S", str(REPO / "tests/support/mcp_echo.py"))


@pytest.fixture(scope="module")
def front(shared_rig):
    """With no patience at all, any server is a slow one."""
    with Lines(shared_rig, *ECHO, program=with_constants({"front._START_PATIENCE": 0})) as front:
        yield front


def test_a_slow_server_still_gives_its_own_handshake(front):
    assert (front.hello["serverInfo"]["name"], front.hello["instructions"]) == ("echo", "Act.")
    assert front.hello["capabilities"].keys() == {"tools", "logging", "resources"}


def test_what_a_client_of_the_handshake_era_is_owed(front):
    def names(page):
        return [tool["name"] for tool in page["result"]["tools"]]

    assert names(front.ask("tools/list")) == ["act"]
    assert names(front.ask("tools/list", cursor=""))[:2] == ["second", "genswap_status"]
    assert front.ask("resources/read", uri="note://x")["error"]["code"] == -32002
    assert front.ask("logging/setLevel", level=5)["error"]["code"] == -32602

    notification = {"method": "notifications/x"}
    call = {"id": 2, "method": "tools/call", "params": {"name": "act"}}
    front.write(json.dumps([notification]).encode())
    front.write(json.dumps([{"id": 1, "method": "ping"}, notification, call, 5]).encode())
    batch = {each["id"]: each for each in front.expect(lambda message: True)}
    assert batch.keys() == {1, 2, None} and batch[None]["error"]["code"] == -32600
    assert (batch[1]["result"], batch[2]["result"]["content"]) == ({}, [])

    again = front.ask("initialize", protocolVersion="2026-07-28", capabilities={})
    assert again["result"]["protocolVersion"] in ("2025-06-18", "2025-11-25")


def test_what_a_stateless_client_is_owed(rig):
    def ask(method, **params):
        return front.ask(method, _meta=envelope(), **params)

    with Lines(rig, *ECHO, shakes_hands=False) as front:
        missing = ask("resources/read", uri="note://x")
        assert missing["error"] == {"code": -32602, "message": "no"}
        assert "result" in ask("ping")  # That version has retired it, but 0.1.0 answered it.
        assert ask("subscriptions/listen", notifications=5)["error"]["code"] == -32602

        uris = ["file:///notes", "note://none"]
        wanted = {"resourceSubscriptions": uris, "promptsListChanged": 1, "toolsListChanged": True}
        params = {"notifications": wanted, "_meta": envelope()}
        front.send(id="listen", method="subscriptions/listen", params=params)
        agreed = front.expect(lambda message: True)["params"]["notifications"]
        assert agreed == {"resourceSubscriptions": uris[:1], "toolsListChanged": True}
        say = [
            {"method": "notifications/resources/updated", "params": {"uri": f"file:///notes{end}"}}
            for end in ("-old", "/today.txt")
        ]
        result = ask("tools/call", name="act", arguments={"say": say})["result"]
        assert result["_meta"][META + "serverInfo"]["name"] == "echo"
        assert front.expect(lambda message: True)["params"] == {
            "uri": "file:///notes/today.txt",
            "_meta": {META + "subscriptionId": "listen"},
        }
        front.send(method="notifications/cancelled", params={"requestId": "listen"})
        until(lambda: ask("tools/call", name="act")["result"]["subscriptions"] == [])
