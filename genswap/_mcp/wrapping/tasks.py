"""MCP tasks outlive a swap: each request about one goes to the process that made it.

A hold on that process's generation keeps it until its tasks are fetched, cancelled or past their
ttl. Two processes may make the same ID, and several clients share each process, so this is also
where a task gets the ID that its client sees, and where it is hidden from other clients.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from ..._client.asynchronous import AsyncCall, AsyncClient, AsyncTurn
from ...protocol import errors
from ...worker.mcp import jsonrpc
from ...worker.mcp.child import is_stateless, read_list
from ...worker.mcp.chores import beside
from ...worker.mcp.jsonrpc import META, Json, RpcError
from ...worker.mcp.tasks import MARK, MOST_TASKS, made_task, no_such_task, related_task, renamed
from ..backends import Tell
from ..clients.eras import capabilities_in
from .forwarding import forward, result_of
from .task_table import MOST_PROCESSES, Task, TaskTable

_EXTENSION = META + "tasks"
_GONE = (
    "The process that ran task {!r} has ended. After a swap it is kept until its tasks are "
    "fetched, cancelled or past their ttl, but not through a crash, not with --exclusive, and not "
    f"behind {MOST_PROCESSES} newer ones. Call the tool again."
)


class TaskCall(AsyncCall):
    """A call whose response is taken note of even if its client no longer waits for it."""

    def __init__(self, call: AsyncCall, settle: Callable[[Json], Json]) -> None:
        super().__init__(call._driver, call.id, call._name, call._exchange)

        async def see_through() -> Json:
            return settle(jsonrpc.loads(await call.result()))

        self.outcome = beside(see_through())


class Tasks:
    def __init__(self, client: AsyncClient, is_shared: bool) -> None:
        self._client = client
        self._is_shared = is_shared
        self._table = TaskTable(is_shared)
        self._making = 0  # The number of running requests that may be answered with a task.
        self._early: list[Callable[[], object]] = []  # Notifications that wait for those answers.

    async def start(self, method: str, params: Json, caller: str) -> AsyncCall | Json:
        # The stateless era has no clients to tell apart, so there the ID is the only key.
        owner = None if is_stateless(method, params) else caller
        if method == "tasks/list":
            return await self._list(params, owner)
        if _names_task(method, params):
            return await self._ask_about(method, params, caller, owner)
        return await self._make(method, params, caller, owner)

    def is_held(self, id: object) -> bool:
        task = self._table.by_id.get(id) if isinstance(id, str) else None
        return task is not None and task.process in self._table.holds

    def part(self, caller: str) -> None:
        self._table.abandon(caller)

    async def _make(self, method: str, params: Json, caller: str, owner: str | None) -> TaskCall:
        def settle(response: Json) -> Json:
            result = result_of(response)
            if (state := made_task(result)) is None:
                return result
            task = self._table.add(response["process"], state["taskId"], owner, unused.pop())
            self._table.note_ttl(task, state)
            return renamed(result, task.their_id, task.id)

        def wind_up(_: object = None) -> None:
            self._making -= 1
            for hold in unused:
                hold.release()
            early, self._early = self._early, []
            for deliver in early:
                deliver()

        self._table.check_room(self._making)
        unused: list[AsyncTurn] = []
        self._making += 1
        try:
            call = None
            while call is None:
                # The hold comes first, since a swap may come before the answer does.
                for hold in unused:
                    hold.release()
                unused[:] = [await self._client.hold()]
                call = await _try_held(unused[0], method, params, caller)
        except BaseException:
            wind_up()
            raise
        making = TaskCall(call, settle)
        making.outcome.add_done_callback(wind_up)
        return making

    async def _ask_about(
        self, method: str, params: Json, caller: str, owner: str | None
    ) -> AsyncCall | Json:
        id = params["taskId"]
        if self._is_shared and not isinstance(id, str):  # The server might take 1 for "1".
            raise RpcError(jsonrpc.INVALID_PARAMS, f"{method} needs a string as its `taskId`.")
        if not isinstance(id, str) or (task := self._table.by_id.get(id)) is None:
            # A server that stores its tasks may know it from before our start.
            return await forward(self._client, method, params, caller, "")
        if task.owner != owner:
            raise no_such_task(id)
        if method == "tasks/get" and task.cancelled is not None:
            return task.cancelled
        message = method, renamed(params, id, task.their_id), caller, task.process
        call = await self._to_process(task.process, *message)
        call = call or await forward(self._client, *message)
        return TaskCall(call, partial(self._settle, task, method))

    def _settle(self, task: Task, method: str, response: Json) -> Json:
        if response["process"] != task.process:
            self._table.let_go(task.process)
            if "error" in response:  # Or else the server stores its tasks, and has found this one.
                raise RpcError(jsonrpc.INVALID_PARAMS, _GONE.format(task.id))
        if method == "tasks/result":
            self._table.finish(task)  # A task that has failed has an error for its result.
        result = renamed(result_of(response), task.their_id, task.id)
        if method in ("tasks/get", "tasks/cancel"):
            self._table.note_ttl(task, result)
            if result.get("status") == "cancelled":
                task.cancelled = result
            # In the stateless era the state of a task that has ended holds all there is to fetch.
            if task.cancelled or "result" in result or "error" in result:
                self._table.finish(task)
        return result

    async def _list(self, params: Json, owner: str | None) -> Json:
        """All pages of all processes, as one page."""
        if self._is_shared and owner is None:
            problem = "Stateless clients cannot be told apart, so their tasks are not listed."
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"{problem} Keep each task's ID.")
        if params.get("cursor") is not None:
            raise RpcError(jsonrpc.INVALID_PARAMS, "No such cursor was given. List without one.")
        found = {each.id: each.cancelled for each in self._table.of(owner) if each.cancelled}

        async def read(process: str | None, method: str, page: Json) -> Json:
            message = method, params | page, None
            if process is None:
                call = await forward(self._client, *message)
            elif (held := await self._to_process(process, *message)) is None:
                return {}
            else:
                call = held
            result = result_of(response := jsonrpc.loads(await call.result()))
            for state in result.get("tasks") or []:
                task = self._table.by_origin.get((response["process"], state.get("taskId")))
                if task is not None and task.owner == owner:
                    found[task.id] = renamed(state, task.their_id, task.id)
                elif task is None and process is None and not self._is_shared:
                    found.setdefault(state.get("taskId"), state)  # The server has stored it.
            return result

        for process in list(self._table.holds):
            with contextlib.suppress(errors.PluginUnavailableError):  # Its tasks died with it.
                await read_list(partial(read, process), "tasks/list")
        await read_list(partial(read, None), "tasks/list")
        return {"tasks": list(found.values())}

    async def _to_process(
        self, process: str, method: str, params: Json, caller: str | None, maker: str | None = None
    ) -> AsyncCall | None:
        """None if the process is not held."""
        while (hold := self._table.holds.get(process)) is not None:
            if (call := await _try_held(hold, method, params, caller, maker)) is not None:
                return call
            if self._table.holds.get(process) is hold:
                self._table.let_go(process)
        return None

    def outward(self, params: Json) -> Json:
        """A server's message, with the ID by which the client knows its task."""
        task = self._table.by_origin.get(tuple(params.pop(MARK, ())))
        return params if task is None else renamed(params, task.their_id, task.id)

    def inward(self, result: Json) -> Json:
        task = self._table.by_id.get(related_task(result) or "")
        return result if task is None else renamed(result, task.id, task.their_id)

    def deliver(self, method: str, params: Json, tell: Tell) -> None:
        """Give a notification about a task to that task's client."""
        task = self._table.by_origin.get(tuple(params[MARK]))
        if task is None and self._making and len(self._early) < MOST_TASKS:
            self._early.append(partial(self.deliver, method, params, tell))
        else:
            tell(None if task is None else task.owner, method, self.outward(params))


def concerns_tasks(method: str, params: Json, hello: Json) -> bool:
    """Whether a request is about a task, or may be answered with one."""
    if "task" in params or method == "tasks/list" or _names_task(method, params):
        return True
    offers = hello.get("capabilities"), capabilities_in(params)
    return method == "tools/call" and all(
        isinstance(each, dict) and _EXTENSION in (each.get("extensions") or ()) for each in offers
    )


def _names_task(method: str, params: Json) -> bool:
    return method.startswith("tasks/") and "taskId" in params


async def _try_held(
    hold: AsyncTurn, method: str, params: Json, caller: str | None, maker: str | None = None
) -> AsyncCall | None:
    """None if the hold has ended, which may only show at the end of an exclusive handover."""
    call = await forward(hold, method, params, caller, maker)
    try:
        if (await anext(call.events())).kind == "done":  # The events stay, for the next reader.
            await call.result()
    except errors.PluginBundleStaleError:
        return None
    except asyncio.CancelledError:
        _ = beside(call.cancel())
        raise
    return call
