"""What a client may ask for, as plain methods that know nothing of sockets.

Each has the name of its op on the wire. Those that go on sending are in `subscriptions.py`.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable

import msgspec

from ...protocol import errors, ops, places, values, wire
from ...protocol.outcomes import OWN_HOOKS, Reason
from ...protocol.results import (
    CallEvent,
    CallInfo,
    CandidateStatus,
    Finding,
    HistoryEntry,
    Receipt,
    Status,
    Tool,
)
from ...protocol.values import Packed
from ..calls import hooks
from ..core.core import Core
from ..model.call import Call, Plan
from ..model.call_parts import ANONYMOUS, Origin
from ..model.client_job import ClientJob
from ..model.generation import Generation
from ..model.items import Items
from ..model.orders import Order
from ..storage.store import Store
from ..storage.uploads import Uploader
from ..system.log import Log, Record
from ..system.side_thread import SideThread
from ..tasks.promises import Promise
from .examination import Examination
from .status import StatusReporter

# These ops make a call. Two of them follow a plan in place of running a tool.
CALLING: dict[str, Plan | None] = {
    "call": None,
    "start": None,
    "attempt": None,
    "transform": hooks.transform,
    "emit": hooks.emit,
}


class Operations:
    def __init__(
        self,
        core: Core,
        store: Store,
        reporter: StatusReporter,
        examination: Examination,
        log: Log,
        state: str,
        thread: SideThread,
        stop: Callable[[Reason], Promise[None]],
    ) -> None:
        self._core = core
        self._routing = core.routing
        self._store = store
        self._reporter = reporter
        self._examination = examination
        self._log = log
        self._state = state
        self._thread = thread
        self._stop = stop
        self._call_ids = map(f"{os.urandom(4).hex()}-{{}}".format, itertools.count(1))

    # Calls and jobs.

    def call(
        self,
        request: wire.Request,
        payload: Packed,
        on_end: Callable[[Call], None],
        on_event: Callable[[CallEvent], None] | None,
        items: Items | None,
    ) -> Call:
        """Set a plain call going, or raise. It may have ended by the time that this returns."""
        core, name, timeout = self._core, self.check(request), request.timeout
        id = request.call_id or next(self._call_ids)
        if id in core.calls.open:
            if request.op == "attempt":
                raise errors.OverloadedError(
                    f"An earlier attempt of the call {id!r} is still open.", "Try again shortly."
                )
            raise errors.BadRequestError(f"The call ID {id!r} is in use.", "Make each one unique.")
        deadline = math.inf if timeout is None else core.timers.now() + timeout
        session, pinned, plan = request.session, request.generation, CALLING[request.op]
        call = Call(
            id,
            name,
            payload,
            on_end,
            on_event,
            session,
            pinned,
            deadline,
            plan,
            request.hold,
            items,
            _origin_of(request) if request.meta or request.trace else ANONYMOUS,
        )
        if request.op == "attempt":
            _make_attempt(call, request)
        core.calls.submit(call)
        return call

    async def start_job(self, request: wire.Request, payload: Packed) -> dict[str, str]:
        name = self.check(request)
        if request.op != "start" or not request.durable or request.timeout is not None:
            raise errors.BadRequestError(
                "A job is made by `start` with `durable`. Only a job has a `key`, and it has no "
                "`timeout` but its tool's."
            )
        live = await self._live()
        self._check_serving()
        self._routing.check(request.generation)
        assert live is not None
        live.find(name)  # An unknown tool is refused now, and not when the job comes to run.
        args, origin = bytes(payload), _origin_of(request)
        return {"id": await self._core.jobs.start(name, args, request.session, request.key, origin)}

    async def job(self, given: ops.ById) -> CallInfo:
        return await self._core.jobs.info(given.id)

    async def jobs(self, given: ops.Listing) -> list[CallInfo]:
        return await self._core.jobs.listing(-1 if given.limit is None else given.limit)

    async def cancel(self, given: ops.ById) -> bool:
        return await self._core.jobs.cancel(given.id)

    async def answer(self, given: ops.Answer) -> None:
        await self._core.asks.answer(given.id, given.allow, given.ask_id, given.value)

    async def open_session(self, given: ops.OpenSession, header: wire.Request) -> dict[str, object]:
        id, resumed = await self._core.sessions.start(given.id, header.generation)
        return {"id": id, "resumed": resumed}

    async def end_session(self, given: ops.EndSession) -> None:
        await self._core.sessions.end(given.id, given.reason)

    # Deploys.

    async def deploy(
        self, given: ops.Deploy, report: Callable[[str], None], uploader: Uploader
    ) -> Receipt:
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
            left_out=given.left_out,
            expect=given.expect,
            dry_run=given.dry_run,
            force=given.force,
            probation=given.probation or 0,
            canary=given.canary,
            allow_breaking=given.allow_breaking,
            provisional=given.provisional,
            report=report,
        )
        try:
            receipt = await self._core.deployer.deploy(order)
        except errors.DeployFailedError:
            self._store.drop_uploads(uploader, given.files)
            raise
        # After a refusal, such as that of `expect`, they stay for the next try.
        self._store.drop_uploads(uploader, given.files)
        return receipt

    async def rollback(self, given: ops.Rollback, report: Callable[[str], None]) -> Receipt:
        live = self._routing.live
        if live and any(seat.is_wrapped for seat in live.seats.values()):
            raise errors.NotFoundError(
                "A wrapped command runs in place, so there is no earlier copy to roll back to.",
                "Undo the edit instead.",
            )
        order = Order("", given.generation, kind="rollback", expect=given.expect, report=report)
        return await self._core.deployer.deploy(order)

    async def promote(self, given: ops.Promote, report: Callable[[str], None]) -> Receipt:
        if given.canary is not None:
            return self._core.deployer.canary.set_share(given.expect, given.canary)
        return await self._core.deployer.promoter.promote(given.expect, report)

    async def discard(self, given: ops.Discard) -> CandidateStatus:
        return await self._core.deployer.canary.discard_for_user(given.expect)

    async def missing(self, given: ops.Missing) -> list[str]:
        return await self._store.missing(given.files)

    async def upload(self, given: ops.Upload, uploader: Uploader) -> None:
        await self._store.upload(uploader, given.pieces)

    # The supervisor itself.

    async def ping(self, given: ops.Nothing) -> None:
        pass

    async def status(self, given: ops.Nothing) -> Status:
        return await self._reporter.status()

    async def doctor(self, given: ops.Nothing) -> list[Finding]:
        return await self._examination.findings()

    async def history(self, given: ops.Nothing) -> list[HistoryEntry]:
        return self._core.history.listing()

    async def tools(self, given: ops.Nothing, header: wire.Request) -> list[Tool]:
        generation = await self._asked_about(header)
        if generation is None:
            return []
        return [
            Tool(
                name,
                each.description,
                each.input_schema,
                each.output_schema,
                each.title,
                each.annotations,
                has_after_call=bool(generation.hooks_around("after_call", name)),
            )
            for name, each in generation.tools().items()
        ]

    async def settings(self, given: ops.Nothing, header: wire.Request) -> msgspec.Raw:
        generation = await self._asked_about(header)
        if generation is None:
            # An empty table would read as "all defaults".
            raise errors.PluginUnavailableError("Nothing has been deployed yet.", "Deploy first.")
        return msgspec.Raw(generation.settings)

    async def logs(self, given: ops.Listing) -> list[Record]:
        def read() -> list[Record]:
            self._log.flush_file()
            return places.read_log(self._state, 100 if given.limit is None else given.limit)

        return await self._thread.submit(read)

    async def stop(self, given: ops.Stop) -> dict[str, str]:
        await self._stop(Reason(given.reason))
        return {"reason": given.reason}

    def check(self, request: wire.Request) -> str:
        """Refuse a call or a job that cannot be taken. Returns the name of its tool or hook."""
        routing, name = self._routing, request.name
        # While the supervisor is still starting, a stamp is checked once something is live.
        if request.generation is not None and (routing.live or self._core.started.done):
            routing.check_pin(request.generation)
        if name is None:
            raise errors.BadRequestError(f"The op {request.op!r} needs a `name` in its header.")
        if routing.stopping or routing.live is None:
            self._check_serving()
        if request.session is not None:
            self._core.sessions.check(request.session)
        if request.stream and (request.durable or CALLING[request.op] is not None):
            raise errors.BadRequestError(
                "Only a plain call of a tool can be a `stream`.",
                "A job gives the list of its items as its result, and a hook gives one value.",
            )
        if request.paced and request.call_id is None:
            raise errors.BadRequestError(
                "A `paced` stream needs a `call_id`.", "Give one, and name it in each `taken`."
            )
        if name in OWN_HOOKS and CALLING[request.op] is not None:
            raise errors.BadRequestError(
                f"Only the supervisor runs the {name!r} hooks.", "Give your hook another name."
            )
        return name

    def _check_serving(self) -> None:
        self._routing.check_running()
        if self._routing.live is None and self._core.started.done:
            raise errors.PluginUnavailableError(
                "Nothing has been deployed yet.", "Run `genswap deploy BUNDLE`."
            )

    async def _asked_about(self, header: wire.Request) -> Generation | None:
        if header.hold is None:
            return await self._live()
        self._routing.check_pin(header.generation)
        return self._routing.held(header.hold, header.generation)

    async def _live(self) -> Generation | None:
        await self._core.started
        return self._routing.live


def _origin_of(request: wire.Request) -> Origin:
    meta, trace = request.meta and wire.checked_meta(request.meta), request.trace
    return Origin(values.pack(meta) if meta else None, values.pack(trace) if trace else None)


def _make_attempt(call: Call, request: wire.Request) -> None:
    """Turn a new call into one attempt at a job that its client stores."""
    if request.stream or not (request.events and request.call_id):
        raise errors.BadRequestError(
            "An `attempt` needs `events` and a `call_id`, and cannot be a `stream`.",
            "Its checkpoints come as events, and each `confirm` names the call.",
        )
    given = ops.decode("attempt", call.payload, ops.Attempt)
    call.payload, call.earlier_attempts = bytes(given.args), given.number - 1
    call.client_job = ClientJob()
    if given.checkpoint is not None:
        call.resume_from(given.checkpoint)
