"""How MCP messages name tasks, and what a worker knows of the tasks that its server has made.

A task is a request that goes on after its answer. In 2025-11-25 the client asks for one with `task`
and fetches it with `tasks/result`. In 2026-07-28 the server chooses, and `tasks/get` has the
result. Which process and which client a task belongs to is for the front to know.
"""

from __future__ import annotations

import os

from . import jsonrpc
from .jsonrpc import META, Json, RpcError, meta_of
from .running import PROGRESS

RELATED = META + "related-task"
STATUS = "notifications/tasks/status"
MARK = "genswap/task"  # In parameters on their way to the front: the process, and the task's ID.
MOST_TASKS = 10_000  # So many are remembered, here and in the front.


def related_task(fields: Json) -> str | None:
    return _id_in(meta_of(fields).get(RELATED))


def made_task(result: Json) -> Json | None:
    """The task's state, if a task is what a request was answered with."""
    state = result if result.get("resultType") == "task" else result.get("task")
    return None if _id_in(state) is None else state


def renamed(fields: Json, old: str, new: str) -> Json:
    """The parameters or the result, with a task's ID changed wherever the protocol puts it."""
    fields = fields | ({"taskId": new} if _id_in(fields) == old else {})
    if _id_in(fields.get("task")) == old:
        fields["task"] = fields["task"] | {"taskId": new}
    if related_task(fields) == old:
        fields["_meta"] = meta_of(fields) | {RELATED: meta_of(fields)[RELATED] | {"taskId": new}}
    return fields


def no_such_task(id: object) -> RpcError:
    return RpcError(jsonrpc.INVALID_PARAMS, f"There is no task {id!r}.")


def _id_in(fields: object) -> str | None:
    id = fields.get("taskId") if isinstance(fields, dict) else None
    return id if isinstance(id, str) else None


class MadeTasks:
    def __init__(self) -> None:
        self.process = os.urandom(6).hex()  # A generation's ID would not show a restart.
        self._tokens: dict[str, int] = {}  # Our progress token for each task, oldest first.
        self._by_token: dict[int, tuple[str, object]] = {}  # Each one's ID, and its client's token.

    def add(self, id: str, token: int, their_token: object) -> None:
        self._tokens[id], self._by_token[token] = token, (id, their_token)
        for table in (self._tokens, self._by_token):
            if len(table) > MOST_TASKS:
                del table[next(iter(table))]  # type: ignore[arg-type]

    def check(self, params: Json, maker: str) -> None:
        """Refuse to answer for another process's task with a task of the same ID."""
        if maker != self.process and _id_in(params) in self._tokens:
            raise no_such_task(params["taskId"])

    def marked(self, method: str, params: Json) -> Json | None:
        """The parameters of a server's message for the front, if it is about a task."""
        id, token = related_task(params), params.get("progressToken")
        if method == PROGRESS:
            id, token = self._by_token.get(token if type(token) is int else 0, (None, None))
            params = params | {"progressToken": token}
        elif method == STATUS:
            id = _id_in(params)
        return None if id is None else params | {MARK: [self.process, id]}
