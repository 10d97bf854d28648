"""A server of the handshake era that does what a test tells it, and ignores unknown methods.

The tool `do` sends each message in `send_first`, and answers the calls named in `end`. Unless it is
to be `held_as` some name, it then answers with all that the server has received.
"""

import json
import os
import sys

LEVELS = ["debug", "info", "error"]
seen, held, level = [], {}, "info"


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def do(id, send_first=(), end=(), held_as=None):
    for message in send_first:
        send(**message)
    for name in end:
        send(id=held.pop(name), result={"content": []})
    if held_as:
        held[held_as] = id
    else:
        send(id=id, result={"content": [], "pid": os.getpid(), "seen": seen})


def serve(id, method, params):
    global level
    if method == "initialize":
        info = {"name": "puppet", "version": "1"}
        offer = {"capabilities": {"tools": {}, "logging": {}}, "instructions": "Pull."}
        send(id=id, result={**offer, "protocolVersion": "2025-11-25", "serverInfo": info})
    elif method == "tools/list":
        tools = [
            {"name": "logs" if "cursor" in params else "do", "inputSchema": {"type": "object"}}
        ]
        send(id=id, result={"tools": tools, "nextCursor": None if "cursor" in params else ""})
    elif method == "logging/setLevel":
        level = params["level"]
        send(id=id, result={})
    elif method == "tools/call" and params["name"] == "logs":
        for each in LEVELS[LEVELS.index(level) :]:
            send(method="notifications/message", params={"level": each, "data": each})
        send(id=id, result={"content": []})
    elif method == "tools/call":
        do(id, **params["arguments"])


if __name__ == "__main__":
    for line in sys.stdin:
        seen.append(message := json.loads(line))
        serve(message.get("id"), message.get("method"), message.get("params") or {})
