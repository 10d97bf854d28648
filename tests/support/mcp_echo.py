"""A server of the handshake era that sends what a test tells it to, and shows what it was told.

Its tool `act` sends the messages in `say`, as many `times` as given. If the last is a request, the
response to that is the call's result. Otherwise the result is what the server knows.
"""

import json
import os
import sys

told = {"subscriptions": [], "environment": dict(os.environ)}
askers = {}
MARKED = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def act(id, say=(), times=1, region=None):
    for message in list(say) * times:
        send(**message)
    if say and "id" in say[-1]:
        askers[say[-1]["id"]] = id
    else:
        send(id=id, result={"content": [], **told})


def result_of(method, params):
    if method == "initialize":
        told["capabilities"] = params["capabilities"]
        capabilities = {"tools": {}, "logging": {}, "resources": {"subscribe": True}}
        info = {"name": "echo", "version": "1"}
        return {**params, "capabilities": capabilities, "serverInfo": info, "instructions": "Act."}
    if method == "tools/list" and "cursor" in params:
        return {"tools": [{"name": "second", "inputSchema": {"type": "object"}}]}
    if method == "tools/list":
        return {"tools": [{"name": "act", "inputSchema": MARKED}], "nextCursor": ""}
    if method == "logging/setLevel":
        told["level"] = params["level"]
    elif method == "resources/read" or params.get("uri") == "note://none":
        raise LookupError(-32002)
    elif method == "resources/subscribe":
        told["subscriptions"].append(params["uri"])
    elif method == "resources/unsubscribe":
        told["subscriptions"].remove(params["uri"])
    else:
        raise LookupError(-32601)
    return {}


for line in sys.stdin:
    message = json.loads(line)
    id, method, params = message.get("id"), message.get("method"), message.get("params") or {}
    if method is None:
        told["last_answer"] = message
        send(id=askers.pop(id), result={"content": [], "got": message})
    elif method == "tools/call":
        act(id, **params.get("arguments") or {})
    elif id is not None:
        try:
            send(id=id, result=result_of(method, params))
        except LookupError as error:
            send(id=id, error={"code": error.args[0], "message": "no"})
