"""Runs OpenCode offline, against a model on loopback whose every step is given."""

import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rig import REPO

PROGRAMS = REPO / "tests/interop/node_modules/.bin"
NPM_OFFLINE = {"npm_config_offline": "true", "npm_config_update_notifier": "false"}
_DOWNLOADS = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
_SESSION_SECONDS = 240


def opencode(rig, command, *words, **settings):
    """What OpenCode prints, with `command` as its MCP server `tools`."""
    config = {"mcp": {"tools": {"type": "local", "command": command}}, **settings}
    rig.file("opencode.json", json.dumps(config), rig.folder)
    (home := rig.folder / ".home").mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), **NPM_OFFLINE}
    env |= {f"OPENCODE_DISABLE_{what}": "1" for what in _DOWNLOADS}
    return subprocess.check_output(
        [PROGRAMS / "opencode", *words],
        cwd=rig.folder,
        env=env,
        stdin=subprocess.DEVNULL,
        text=True,
        timeout=_SESSION_SECONDS,
    )


def run_session(rig, command, calls):
    """The results that the model is sent for `calls`, each a tool's name and its arguments."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Model) as server:
        server.calls, server.results = calls, []
        threading.Thread(target=server.serve_forever).start()
        provider = {
            "npm": "@ai-sdk/openai-compatible",  # OpenCode has it built in.
            "options": {"baseURL": f"http://127.0.0.1:{server.server_port}/v1"},
            "models": {"script": {"tool_call": True}},
        }
        try:
            shown = opencode(
                rig,
                command,
                *("run", "--title", "Scripted", "Work on the tools."),
                provider={"loopback": provider},
                enabled_providers=["loopback"],
                model="loopback/script",
                share="disabled",
                lsp=False,
                formatter=False,
                snapshot=False,
            )
        finally:
            server.shutdown()
    assert len(server.results) == len(calls), shown
    return server.results


class _Model(BaseHTTPRequestHandler):
    """OpenAI's chat completions, as a stream of one chunk."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        results = [each["content"] for each in request["messages"] if each["role"] == "tool"]
        self.server.results, number = results, len(results)
        choice = {"delta": {"content": "Done."}, "finish_reason": "stop"}
        if number < len(self.server.calls):
            name, arguments = self.server.calls[number]
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
            choice = {"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}
        chunk = json.dumps({"choices": [{"index": 0, **choice}]})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {chunk}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *words):
        pass
