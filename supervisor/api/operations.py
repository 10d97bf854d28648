"""The control ops: everything on the wire that is not a call. Each has the name of its method."""

from __future__ import annotations

import os
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from ...protocol import errors, ops, places, values, wire
from ...protocol.bundle.config import WRAPPED
from ...protocol.outcomes import Reason
from ...protocol.results import Tool
from ...protocol.values import Packed
from ..core.core import Core
from ..model.orders import Order
from ..model.routing import Generation
from ..storage.store import Store
from ..system.log import Log, Record
from ..system.side_thread import Sidecar
from ..system.state_folder import StateFolder
from ..tasks.promises import Promise, begin
from .exchange import Exchange
from .status import StatusReporter

_MOST_PENDING = 20_000
_STREAMING = object()  # The op replies by itself, later.
_ARGUMENTS: dict[str, type[ops.Nothing]] = {
    "deploy": ops.Deploy,
    "rollback": ops.Rollback,
    "missing": ops.Missing,
    "upload": ops.Upload,
    "ping": ops.Nothing,
    "status": ops.Nothing,
    "history": ops.Nothing,
    "tools": ops.Nothing,
    "settings": ops.Nothing,
    "stop": ops.Stop,
    "events": ops.Nothing,
    "logs": ops.Listing,
    "withdraw": ops.Withdraw,
    "job": ops.ById,
    "jobs": ops.Listing,
    "result": ops.ById,
    "cancel": ops.ById,
    "answer": ops.Answer,
    "open_session": ops.OpenSession,
    "end_session": ops.EndSession,
}


class Control:
    def __init__(
        self,
        core: Core,
        store: Store,
        state: StateFolder,
        log: Log,
        reporter: StatusReporter,
        chores: Sidecar,
        stop: Callable[[Reason], Promise[None]],
    ) -> None:
        self._core = core
        self._store = store
        self._state = state
        self._log = log
        self._reporter = reporter
        self._chores = chores
        self._stop = stop

    def perform(
        self, exchange: Exchange, op: str, payload: Packed, remote: bool
    ) -> Promise[bytes | None]:
        kind = _ARGUMENTS.get(op)
        if kind is None:
            known = ["call", "start", "transform", "emit", *_ARGUMENTS]
            raise errors.BadRequestError(
                f"There is no op {op!r}.{errors.did_you_mean(op, known)}",
                f"The ops are {', '.join(known)}.",
            )
        arguments = ops.decode(op, payload, kind)
        if remote and isinstance(arguments, ops.Deploy) and arguments.path is not None:
            raise errors.UnauthorizedError(
                "A remote peer cannot name a path on the supervisor's machine.",
                "Upload the bundle, as `genswap deploy --endpoint` does.",
            )
        if exchange.client.pending + len(exchange.client.streams) >= _MOST_PENDING:
            raise errors.OverloadedError("This client has too many requests without a reply.")
        return begin(_encoded(getattr(self, op)(exchange, arguments)))

    async def deploy(self, exchange: Exchange, given: ops.Deploy) -> object:
        if given.files is None and not (given.path and os.path.isabs(given.path)):
            raise errors.BadRequestError(
                "A deploy needs the bundle's absolute `path`.",
                "The supervisor does not know your working directory, so send the whole path.",
            )
        if "\0" in (given.path or ""):
            raise errors.BadRequestError("The `path` holds a null character.")
        order = Order(
            "upload" if given.files is not None else os.path.normpath(given.path or ""),
            files=given.files,
            expect=given.expect,
            dry_run=given.dry_run,
            force=given.force,
            probation=given.probation or 0,
            allow_breaking=given.allow_breaking,
            provisional=given.provisional,
        )
        return await self._order(exchange, order)

    async def rollback(self, exchange: Exchange, given: ops.Rollback) -> object:
        live = self._core.routing.live
        if live and any(WRAPPED in seat.spec.config.config for seat in live.seats.values()):
            raise errors.NotFoundError(
                "A wrapped command runs in place, so there is no earlier copy to roll back to.",
                "Undo the edit instead.",
            )
        order = Order(generation=given.generation, kind="rollback", expect=given.expect)
        return await self._order(exchange, order)

    async def missing(self, exchange: Exchange, given: ops.Missing) -> object:
        return await self._store.missing(given.files)

    async def upload(self, exchange: Exchange, given: ops.Upload) -> None:
        await self._store.upload(given.pieces)

    async def status(self, exchange: Exchange, given: ops.Nothing) -> object:
        return await self._reporter.status()

    async def history(self, exchange: Exchange, given: ops.Nothing) -> object:
        return self._core.history.listing()

    async def tools(self, exchange: Exchange, given: ops.Nothing) -> object:
        live = await self._live()
        return [
            Tool(name, each.description, each.input_schema, each.output_schema)
            for name, each in (live.tools() if live else {}).items()
        ]

    async def settings(self, exchange: Exchange, given: ops.Nothing) -> object:
        live = await self._live()
        if live is None:
            # An empty table would read as "all defaults".
            raise errors.PluginUnavailableError("Nothing has been deployed yet.", "Deploy first.")
        return msgspec.Raw(live.settings)

    async def stop(self, exchange: Exchange, given: ops.Stop) -> object:
        await self._stop(Reason(given.reason))
        return {"reason": given.reason}

    async def events(self, exchange: Exchange, given: ops.Nothing) -> object:
        def follow(record: Record) -> None:
            exchange.event(wire.encode(record), droppable=True)

        exchange.wants_events = True
        self._log.followers.append(follow)
        exchange.client.streams[exchange] = lambda: self._log.followers.remove(follow)
        exchange.event(values.NIL)  # Says that nothing is missed from here on.
        return _STREAMING

    async def logs(self, exchange: Exchange, given: ops.Listing) -> object:
        def read() -> object:
            self._log.flush_file()
            return places.read_log(self._state.path, 100 if given.limit is None else given.limit)

        return await self._chores.submit(read)

    async def ping(self, exchange: Exchange, given: ops.Nothing) -> None:
        pass

    async def withdraw(self, exchange: Exchange, given: ops.Withdraw) -> None:
        streams = exchange.client.streams
        for stream in [each for each in streams if each.id == given.id]:
            streams.pop(stream)()
            stream.reply(values.NIL, None)

    async def job(self, exchange: Exchange, given: ops.ById) -> object:
        return await self._core.jobs.info(given.id)

    async def jobs(self, exchange: Exchange, given: ops.Listing) -> object:
        return await self._core.jobs.listing(-1 if given.limit is None else given.limit)

    async def result(self, exchange: Exchange, given: ops.ById) -> object:
        job = await self._core.jobs.follow(given.id, exchange)
        if job is not None and exchange.client.is_gone:
            job.followers.remove(exchange)
        elif job is not None:
            exchange.client.streams[exchange] = lambda: job.followers.remove(exchange)
        return _STREAMING

    async def cancel(self, exchange: Exchange, given: ops.ById) -> object:
        return await self._core.jobs.cancel(given.id)

    async def answer(self, exchange: Exchange, given: ops.Answer) -> None:
        await self._core.asks.answer(given.id, given.allow, given.ask_id, given.value)

    async def open_session(self, exchange: Exchange, given: ops.OpenSession) -> object:
        id, resumed = await self._core.sessions.start(given.id)
        return {"id": id, "resumed": resumed}

    async def end_session(self, exchange: Exchange, given: ops.EndSession) -> None:
        await self._core.sessions.end(given.id, given.reason)

    async def _order(self, exchange: Exchange, order: Order) -> object:
        if exchange.wants_events:
            order.report = lambda text: exchange.event(wire.encode(text), droppable=True)
        return await self._core.swaps.deploy(order)

    async def _live(self) -> Generation | None:
        await self._core.started
        return self._core.routing.live


async def _encoded(op: Coroutine[Any, Any, object]) -> bytes | None:
    result = await op
    return None if result is _STREAMING else wire.encode(result)
