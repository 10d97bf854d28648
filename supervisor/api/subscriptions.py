"""The ops about what lasts until its client ends it or leaves: events, results, calls, holds."""

from __future__ import annotations

import os

from ...protocol import errors, ops, values, wire
from ...protocol.outcomes import Reason
from ..calls import verdicts
from ..core.core import Core
from ..model.call import Call
from ..model.events import Report
from ..system.log import record_of
from .exchange import MOST_UNREAD_BYTES, Exchange

MOST_HOLDS = 10_000  # This limits one client.


class Subscriptions:
    def __init__(self, core: Core) -> None:
        self._core = core

    async def events(self, exchange: Exchange, given: ops.Events) -> None:
        follow = _Follower(exchange, given.only)
        exchange.wants_events = True
        exchange.client.subscriptions[exchange] = self._core.events.subscribe(Report, follow)
        exchange.event(values.NIL)  # This says that nothing is missed from here on.

    async def result(self, exchange: Exchange, given: ops.ById) -> None:
        job = await self._core.jobs.follow(given.id, exchange)
        if job is not None and exchange.client.is_gone:
            job.followers.remove(exchange)
        elif job is not None:
            exchange.client.subscriptions[exchange] = lambda: job.followers.remove(exchange)

    async def withdraw(self, exchange: Exchange, given: ops.Withdraw) -> None:
        subscriptions = exchange.client.subscriptions
        for subscription in [each for each in subscriptions if each.id == given.id]:
            subscriptions.pop(subscription)()
            subscription.reply(values.NIL, None)
        self._acknowledge(exchange)

    async def taken(self, exchange: Exchange, given: ops.Taken) -> None:
        if call := self._own_call(exchange, given.id):
            self._core.calls.streams.taken(call, given.count)
        self._acknowledge(exchange)

    async def confirm(self, exchange: Exchange, given: ops.ById) -> None:
        if (call := self._own_call(exchange, given.id)) and call.client_job:
            call.client_job.confirm()
        self._acknowledge(exchange)

    async def abandon(self, exchange: Exchange, given: ops.ById) -> None:
        """As if its client had left. Unlike a cancel, this lets the call's child jobs go on."""
        if call := self._own_call(exchange, given.id):
            self._core.calls.end(call, verdicts.cancelled(Reason.DISCONNECT))
        self._acknowledge(exchange)

    async def hold(self, exchange: Exchange, given: ops.Nothing, header: wire.Request) -> None:
        await self._core.started
        if header.session is not None:
            self._core.sessions.check(header.session)
        client, id = exchange.client, os.urandom(12).hex()
        if len(client.holds) >= MOST_HOLDS:
            raise errors.OverloadedError(
                f"This client has {MOST_HOLDS:,} holds.", "Release each one when it has served."
            )
        if not client.is_gone:
            generation = self._core.routing.hold(id, header.generation, header.session).id
            client.holds.add(id)
            exchange.reply(wire.encode({"id": id, "generation": generation}), generation)

    async def release(self, exchange: Exchange, given: ops.ById) -> None:
        if given.id not in exchange.client.holds:
            raise errors.NotFoundError(
                f"This connection has no hold {given.id!r:.100}.",
                "Release a hold once, on the connection that took it.",
            )
        exchange.client.holds.remove(given.id)
        self._core.routing.release(given.id)
        self._acknowledge(exchange)

    def _own_call(self, exchange: Exchange, id: str) -> Call | None:
        """None is no error, since the call may have ended by now."""
        call = self._core.calls.open.get(id)
        return call if call in exchange.client.calls else None

    def _acknowledge(self, exchange: Exchange) -> None:
        exchange.reply(values.NIL, self._core.routing.live_id)


class _Follower:
    """Sends a client the log, or else `only` the events that it acts on.

    A client that reads too slowly loses lines of the log. It never loses an event that it acts on:
    if too many of those pile up, the subscription ends with an error instead.
    """

    def __init__(self, exchange: Exchange, only: list[str] | None) -> None:
        self._exchange = exchange
        self._only = only and frozenset(only)
        self._piled_up = 0

    def __call__(self, report: Report) -> None:
        exchange, client = self._exchange, self._exchange.client
        if self._only is None:
            if report.is_logged:
                exchange.event(wire.encode(record_of(report)), droppable=True)
        elif report.describe()[1] in self._only:
            data = wire.encode(record_of(report))
            # Each counts as at least a kilobyte, which bounds their number too.
            self._piled_up = self._piled_up + max(len(data), 1024) if client.is_behind() else 0
            exchange.event(data)
            if self._piled_up > MOST_UNREAD_BYTES:
                client.subscriptions.pop(exchange)()
                exchange.refuse(
                    errors.OverloadedError("This client has too many unread events."), None
                )
