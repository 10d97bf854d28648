"""Puts a notice, such as that old code ran, into the response with which the work ends.

That need not be the response to the request that began it. A question to a stateless client and a
task both put the end off to a later request, and by then the edit may have been mended.
"""

from __future__ import annotations

from ...worker.mcp.jsonrpc import Json
from ...worker.mcp.tasks import MOST_TASKS, made_task

_THEN = "genswap: that was so when this call began, and the code of that time has answered."


class Notices:
    def __init__(self) -> None:
        self._owed: dict[tuple[str, str], str] = {}  # By the parameter that a later request gives.

    def attach(self, notice: str, method: str, params: Json, response: Json) -> Json:
        """`response` has a `result` or an `error`. `notice` is what holds now, and may be empty."""
        name = "taskId" if method.startswith("tasks/") else "requestState"
        owed = self._owed.get((name, str(params.get(name)))) if name in params else None
        if (sequel := _sequel(response.get("result") or {})) is None:
            notice = f"{owed}\n{_THEN}" if owed else notice
            return _annotated(response, method, notice) if notice else response
        self._owed.pop(sequel, None)  # A server may use a task's ID again.
        if notice := owed or notice:
            self._owed[sequel] = notice
            if len(self._owed) > MOST_TASKS:
                del self._owed[next(iter(self._owed))]
        return response


def _sequel(result: Json) -> tuple[str, str] | None:
    """The parameter by which a later request will take up this work, unless it has ended."""
    if result.get("resultType") == "input_required":
        return "requestState", result["requestState"]
    task = made_task(result)
    return None if task is None else ("taskId", task["taskId"])


def _annotated(response: Json, method: str, notice: str) -> Json:
    if isinstance(error := response.get("error"), dict):
        return response | {"error": error | {"message": f"{error.get('message')}\n{notice}"}}
    if not isinstance(result := response.get("result"), dict):
        return response
    if method == "tasks/get":  # In the stateless era a task's last state holds its response.
        return response | {"result": _annotated(result, "tasks/result", notice)}
    block = {"type": "text", "text": notice}
    places: dict[str, tuple[str, Json]] = {
        "tools/call": ("content", block),
        "tasks/result": ("content", block),
        "prompts/get": ("messages", {"role": "user", "content": block}),
        "resources/read": ("contents", {"uri": "genswap:notice", "text": notice}),
    }
    if method not in places:  # A list, for one, has no place for text that an agent would read.
        return response
    key, item = places[method]
    items = result.get(key) or []
    items = items if isinstance(items, list) else [items]
    return response | {"result": result | {key: [*items, item]}}
