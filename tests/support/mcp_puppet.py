"""A server of the handshake era that does what a test tells it, and ignores unknown methods.

The tool `do` sends each message in `send_first`, and answers the calls named in `end`. Unless it is
to be `held_as` some name, it then answers with all that the server has received.
As a task, it does the same and is answered with the next ID of "1", "2" and so on.
"""

import json
import os
import sys

LEVELS = ["debug", "info", "error"]
seen, held, tasks, level = [], {}, {}, "info"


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


def make_task(id, params):
    name = str(len(tasks) + 1)
    tasks[name] = {"taskId": name, "status": "working", "pid": os.getpid(), **params["task"]}
    tasks[name]["meta"], tasks[name]["asks"] = params.get("_meta"), "asks" in params["arguments"]
    send(method="notifications/tasks/status", params=tasks[name])
    send(id=id, result={"task": tasks[name]})


def serve_task(id, method, params):
    task = tasks.get(params.get("taskId"))
    related = {"_meta": {"io.modelcontextprotocol/related-task": {"taskId": params.get("taskId")}}}
    if method == "tasks/list":
        at = int(params.get("cursor", 0))
        more = {"nextCursor": str(at + 1)} if at + 1 < len(tasks) else {}
        send(id=id, result={"tasks": list(tasks.values())[at : at + 1], **more})
    elif task is None:
        send(id=id, error={"code": -32602, "message": "The puppet has no such task."})
    elif method == "tasks/result" and task["asks"]:
        held["fetch"] = id
    elif method == "tasks/result":
        send(id=id, result={"content": [], "pid": os.getpid(), **related})
    else:
        task["status"] = "cancelled" if method == "tasks/cancel" else task["status"]
        if task["meta"]:
            send(method="notifications/progress", params={**task["meta"], "progress": 1, **related})
        if task["asks"]:
            send(id="q", method="elicitation/create", params={"message": "Name?", **related})
        send(id=id, result=task)


def serve(id, method, params):
    global level
    if method == "initialize":
        info = {"name": "puppet", "version": "1"}
        offer = {
            "capabilities": {"tools": {}, "logging": {}, "tasks": {"list": {}}},
            "instructions": "Pull.",
        }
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
    elif method == "tools/call" and "task" in params:
        make_task(id, params)
    elif method and method.startswith("tasks/"):
        serve_task(id, method, params)
    elif id == "q" and "fetch" in held:
        send(id=held.pop("fetch"), result={"content": [], "answer": seen[-1]["result"]})
    elif method == "tools/call":
        do(id, **params["arguments"])


if __name__ == "__main__":
    for line in sys.stdin:
        seen.append(message := json.loads(line))
        serve(message.get("id"), message.get("method"), message.get("params") or {})
