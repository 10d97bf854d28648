"""The methods of `Client` and `AsyncClient`, and of their sessions."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

from msgspec.msgpack import decode

from ..protocol import places
from ..protocol.errors import SupervisorUnavailableError
from ..protocol.results import CallInfo, CandidateStatus, HistoryEntry, Receipt, Status
from .address import Address, StrPath
from .callbacks import settle
from .calling import Calling, CallT, Listing, StreamT
from .steps import Driver, Limit, Steps, Wait, control, operation, send

_STATUS_PATIENCE = 7.0


class BaseSession(Calling[CallT, StreamT]):
    id: str
    resumed: bool
    """Whether a session with this ID was open before."""

    def __init__(self, driver: Driver, generation: str | None, id: str, resumed: bool) -> None:
        self._driver, self._generation = driver, generation
        self.id = self._session = id
        self.resumed = resumed

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @operation
    def end(self, reason: str = "deleted") -> Steps[None]:
        """Store the end and run `session_end`. `reset` and `deleted` cancel its calls and jobs."""
        yield from control(self._driver, "end_session", {"id": self.id, "reason": reason})


SessionT = TypeVar("SessionT", bound=BaseSession[Any, Any])


class BaseClient(Listing[CallT, StreamT], Generic[CallT, StreamT, SessionT]):
    _session_type: type[SessionT]
    _driver_type: Callable[[Address], Driver]

    def __init__(
        self,
        address: StrPath | None = None,
        *,
        generation: str | None = None,
        key: StrPath | None = None,
        server_key: StrPath | None = None,
    ) -> None:
        """`address` is a state folder or an endpoint.

        Its default is $GENSWAP_ENDPOINT, then $GENSWAP_STATE, then ./.genswap. With `generation`,
        calls are refused unless that one is live or the candidate. A tcp:// endpoint needs `key`, a
        file made by `genswap keygen`. Nothing is connected before the first request.
        """
        self._address = Address(address, key, server_key)
        self._generation = generation
        self._driver = type(self)._driver_type(self._address)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._address.name}>"

    @operation
    def deploy(
        self,
        path: StrPath,
        *,
        expect: str | None = None,
        dry_run: bool = False,
        force: bool = False,
        probation: float | None = None,
        canary: float | None = None,
        allow_breaking: bool = True,
        on_progress: Callable[[str], object] | None = None,
    ) -> Steps[Receipt]:
        """Make the bundle at `path` live, or raise and leave the live generation as it is.

        `expect` is the generation that must be live now. `dry_run` only imports and checks.
        `force` gives unchanged plugins fresh workers too. With `probation`, the answer comes that
        many seconds later, and a generation that fails meanwhile is rolled back.

        With `canary` it does not go live. It becomes the candidate, and gets that share of the new
        calls until `promote` or `discard`, one of which a `probation` then does by itself.
        """
        arguments: dict[str, Any] = {
            "expect": expect,
            "dry_run": dry_run,
            "force": force,
            "probation": probation,
            "allow_breaking": allow_breaking,
        }
        if canary is not None:  # An older supervisor refuses a field that it does not know.
            arguments["canary"] = canary
        if self._address.is_remote:
            from .upload import upload

            arguments |= yield from upload(self._driver, os.fspath(path), on_progress)
        else:
            arguments["path"] = os.path.abspath(path)
        return (yield from self._order("deploy", arguments, on_progress))

    @operation
    def rollback(
        self,
        generation: str | None = None,
        *,
        expect: str | None = None,
        on_progress: Callable[[str], object] | None = None,
    ) -> Steps[Receipt]:
        """Go one step back or, given an ID, deploy one of the last 10 generations again."""
        arguments = {"generation": generation, "expect": expect}
        return (yield from self._order("rollback", arguments, on_progress))

    @operation
    def promote(self, *, canary: float | None = None, expect: str | None = None) -> Steps[Receipt]:
        """Make the candidate live or, with `canary`, only give it that share of the calls.

        `expect` is the ID that the candidate must have.
        """
        return (yield from self._order("promote", {"canary": canary, "expect": expect}, None))

    @operation
    def discard(self, *, expect: str | None = None) -> Steps[CandidateStatus]:
        """End the candidate, and return how it did. The calls that it has may finish."""
        discarded = yield from control(self._driver, "discard", {"expect": expect})
        return decode(discarded, type=CandidateStatus)

    @operation
    def status(self) -> Steps[Status]:
        """What is live, what is draining, and how each plugin is doing."""
        # People ask for this when something is wrong, so it does not wait as long as others do.
        limit = Limit(time.monotonic() + _STATUS_PATIENCE, self._address.unanswering)
        return decode((yield from control(self._driver, "status", limit=limit)), type=Status)

    @operation
    def history(self) -> Steps[list[HistoryEntry]]:
        """The deploys and rollbacks that went live, newest first."""
        return decode((yield from control(self._driver, "history")), type=list[HistoryEntry])

    @operation
    def stop(self, reason: Literal["shutdown", "restart"] = "shutdown") -> Steps[None]:
        """Stop the supervisor, and return once its state folder is free. `reason` is a label."""
        yield from control(self._driver, "stop", {"reason": reason})

    @operation
    def job(self, id: str) -> Steps[CallT]:
        """The job with this ID, whoever started it."""
        yield from control(self._driver, "job", {"id": id})
        return self._call_type(self._driver, id)

    @operation
    def jobs(self, limit: int | None = None) -> Steps[list[CallInfo]]:
        """The unfinished jobs, then the ended ones; newest first in each group."""
        listing = yield from control(self._driver, "jobs", {"limit": limit})
        return decode(listing, type=list[CallInfo])

    @operation
    def open_session(self, id: str | None = None) -> Steps[SessionT]:
        """Open or resume a session, and run `session_start`. It outlives swaps and this client."""
        header = self._header("open_session")
        opened = decode((yield from control(self._driver, header, {"id": id})))
        return self._session_type(self._driver, self._generation, opened["id"], opened["resumed"])

    @operation
    def _recent_log(self, count: int) -> Steps[list[dict[str, Any]]]:
        """The newest lines of the log, from the supervisor or else from the folder that it left."""
        try:
            reply = yield from control(self._driver, "logs", {"limit": count})
        except SupervisorUnavailableError:
            state = self._address.state
            if state is None or not (records := places.read_log(state, count)):
                raise
            return records
        return decode(reply, type=list[dict[str, Any]])

    def _order(
        self, op: str, arguments: dict[str, Any], on_progress: Callable[[str], object] | None
    ) -> Steps[Receipt]:
        exchange = send(self._driver, op, arguments, events=on_progress is not None)
        while True:
            yield Wait(exchange, events=0)
            if on_progress is None or not exchange.events:
                return decode(exchange.result(), type=Receipt)
            yield from settle(on_progress(decode(exchange.events.pop(0))))
