"""`genswap mcp --http` on a free port of loopback, and a client that speaks bare HTTP to it."""

import contextlib
import http.client
import itertools
import json
import os
import re
import subprocess

from commands import GENSWAP
from rig import PATIENCE, until

META = "io.modelcontextprotocol/"
STATELESS = "2026-07-28"
HELLO = {"protocolVersion": "2025-11-25", "clientInfo": {"name": "t", "version": "1"}}
_USUAL = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}


def with_constants(values):
    """The command, with some bounds changed. Each is named by its path below `genswap._mcp`."""
    lines = ["from importlib import import_module"]
    for path, value in values.items():
        module, _, name = path.rpartition(".")
        lines += [f"it = import_module('genswap._mcp.{module}')", f"assert hasattr(it, {name!r})"]
        lines += [f"it.{name} = {value!r}"]
    return (GENSWAP[0], "-P", "-c", "; ".join([*lines, "from genswap._cli import main; main()"]))


# On a busy machine a server may need more than a second to list its tools, and a client too.
PATIENT = with_constants({"catalog._LISTS_PATIENCE": 60, "clients.tool_list._PATIENCE": 60})


def envelope(capabilities=None, **more):
    fields = {"protocolVersion": STATELESS, "clientCapabilities": capabilities or {}, **more}
    return {META + key: value for key, value in fields.items()}


class Response:
    def __init__(self, connection):
        self._connection, self._body = connection, connection.getresponse()
        self.status, self.headers = self._body.status, self._body.headers

    def __iter__(self):
        """Its messages, as they come."""
        if self.headers.get_content_type() == "application/json":
            yield json.load(self._body)
        for line in self._body:
            if line.startswith(b"data:"):
                yield json.loads(line[5:])

    def next(self):
        return next(iter(self))

    def last(self):
        return list(self)[-1]

    def close(self):
        self._body.close()
        self._connection.close()


class Served:
    """Its stdin is closed. `rig` stops it, and checks that it leaves no process."""

    def __init__(self, rig, *words, env=None, program=GENSWAP):
        command = [*program, "mcp", "--http", "127.0.0.1:0", *words]
        with open(rig.folder / "stderr", "a") as log:
            self.process = rig.process = subprocess.Popen(
                ["sh", "-c", 'exec "$@" <&-', "sh", *command],
                cwd=rig.folder,
                env={**os.environ, **(env or {})},
                stderr=log,
            )

        def address():
            assert self.process.poll() is None, rig.stderr()
            return re.search(r"http://127\.0\.0\.1:(\d+)/mcp\n", rig.stderr())

        found = until(address, "the URL is printed")
        self.url, self.port = found[0].strip(), int(found[1])

    def wait_until_live(self):
        """A list waits for the first deploy, and for the swap of any save."""
        assert "result" in self.stateless("tools/list").last()

    def send(self, *request, **options):
        return Response(self.connect(*request, **options))

    def connect(self, verb, body=None, headers=None, path="/mcp"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        given = {key: value for key, value in (_USUAL | (headers or {})).items() if value}
        with contextlib.suppress(ConnectionError):  # It may refuse a body before the end.
            connection.request(verb, path, body, given)
        return connection

    def post(self, headers=None, **message):
        return self.send("POST", json.dumps({"jsonrpc": "2.0", **message}), headers)

    def initialize(self, headers=None, **params):
        params = {**HELLO, "capabilities": {}, **params}
        return self.post(headers, id=0, method="initialize", params=params)

    def stateless(self, method, headers=None, meta=None, **params):
        mirrored = {
            "MCP-Protocol-Version": STATELESS,
            "Mcp-Method": method,
            "Mcp-Name": params.get("name") or params.get("uri"),
        }
        params["_meta"] = envelope() if meta is None else meta
        return self.post(mirrored | (headers or {}), id=1, method=method, params=params)


class Session:
    def __init__(self, served, headers=None, **params):
        self._served, self._ids = served, itertools.count(1)
        response = served.initialize(headers, **params)
        self.hello = response.last()["result"]
        self.headers = {"Mcp-Session-Id": response.headers["Mcp-Session-Id"], **(headers or {})}
        assert self.post(method="notifications/initialized").status == 202

    def post(self, **message):
        return self._served.post(self.headers, **message)

    def start(self, method, **params):
        return self.post(id=next(self._ids), method=method, params=params)

    def call(self, tool, **arguments):
        return self.start("tools/call", name=tool, arguments=arguments)

    def news(self):
        return self._served.send("GET", headers=self.headers)

    def end(self):
        return self._served.send("DELETE", headers=self.headers).status
