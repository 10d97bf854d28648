"""Which generations there are, and which of them takes a new request.

Holds and sessions are known here, since each keeps a client's calls together: a hold in one
generation, and a session on one side of a canary and on one replica.
"""

from __future__ import annotations

from collections import deque

from ...protocol.errors import (
    PluginBundleStaleError,
    PluginUnavailableError,
    SupervisorUnavailableError,
)
from ...protocol.outcomes import Reason
from .call import Call
from .candidate import Candidate
from .generation import Generation, Lease
from .seat import Seat
from .states import Phase

_BESIDE_LIVE = (Phase.CANDIDATE, Phase.DRAINING, Phase.WARM)


class Routing:
    def __init__(self, was_live: set[str]) -> None:
        # All that are neither retired nor rejected, oldest first.
        self.generations: list[Generation] = []
        # This is for deploys and for reports. To run something, take a `lease`.
        self.live: Generation | None = None
        self.candidate: Candidate | None = None
        self.discarded: deque[str] = deque(maxlen=100)  # The IDs of the latest such candidates.
        self.builtins: dict[str, Seat] = {}
        self.stopping: Reason | None = None
        self.was_live = was_live  # The IDs in the history.
        self.refusals = 0  # The number of requests that were refused as stale.
        # A hold is a client's lease, by its ID. The calls that name it stay in that generation.
        self.holds: dict[str, Lease] = {}
        # Each session until its `session_end` has run, with the pin of the client that opened it.
        self.sessions: dict[str, str | None] = {}
        self.session_calls: dict[str, dict[Call, None]] = {}  # Their open top-level calls.

    @property
    def live_id(self) -> str | None:
        return self.live.id if self.live else None

    @property
    def candidate_id(self) -> str | None:
        return self.candidate.generation.id if self.candidate else None

    @property
    def draining(self) -> list[Generation]:
        return [each for each in self.generations if each.phase is Phase.DRAINING]

    @property
    def settled(self) -> list[Generation]:
        """Those whose seats are open: the live one, and then the others from the newest."""
        others = [each for each in self.generations if each.phase in _BESIDE_LIVE]
        return [self.live, *reversed(others)] if self.live else []

    def lease(self, call: Call) -> Lease | None:
        """Choose the generation for a top-level call. None means that nothing has gone live yet."""
        generation = self.live
        if generation is None:
            return None
        if call.pinned is not None:
            self.check_pin(call.pinned)
        if call.hold is not None:
            generation = self.held(call.hold, call.pinned)
        elif self.candidate is not None and call.job is None and not call.is_periodic:
            side = self.side(call.pinned, call.session)
            if call.pinned or call.plan or side.has_tool(call.name):
                generation = side
        return generation.lease(call)

    def side(self, pinned: str | None, session: str | None) -> Generation:
        """The live generation or the candidate: the one that is named, or else by their shares."""
        live, candidate = self.live, self.candidate
        assert live is not None
        if session is not None:
            pinned = pinned or self.sessions.get(session)
        if candidate is None or pinned == live.id:
            return live
        is_taken = pinned == candidate.generation.id or candidate.takes(session)
        return candidate.generation if is_taken else live

    def hold(self, id: str, pinned: str | None = None, session: str | None = None) -> Generation:
        """Keep the generation that a call would get from retiring. No deploy waits for this."""
        self.check_running()
        self.check_pin(pinned)
        if self.live is None:
            raise PluginUnavailableError("Nothing has been deployed yet.", "Deploy first.")
        lease = self.holds[id] = self.side(pinned, session).lease(id)
        return lease.generation

    def held(self, id: str, pinned: str | None = None) -> Generation:
        if id not in self.holds:
            why = "it was released or outlasted `retire_after`, or the supervisor was restarted"
            raise self.refuse_held(None, f"There is no hold {id!r}. If there was one, {why}.")
        generation = self.holds[id].generation
        if pinned not in (None, generation.id):
            message = f"The request is for generation {pinned}, but its hold is on {generation.id}."
            raise self.refuse_held(generation.id, message)
        return generation

    def release(self, id: str) -> None:
        if (lease := self.holds.pop(id, None)) is not None:
            lease.release()

    def holds_on(self, generation: Generation) -> list[str]:
        return [id for id, lease in self.holds.items() if lease.generation is generation]

    def refuse_held(self, held: str | None, message: str) -> PluginBundleStaleError:
        self.refusals += 1
        details = {"loaded": held, "deployed": self.live_id}
        return PluginBundleStaleError(message, "Begin again with a new hold.", details)

    def generations_with(self, seat: Seat) -> list[Generation]:
        return [each for each in self.generations if each.keeps(seat)]

    def join_session(self, session: str, call: Call) -> None:
        self.session_calls.setdefault(session, {})[call] = None

    def leave_session(self, session: str, call: Call) -> None:
        calls = self.session_calls[session]
        del calls[call]
        if not calls:
            del self.session_calls[session]
            self._forget_if_over(session)

    def end_session(self, session: str) -> None:
        self.sessions.pop(session, None)
        self._forget_if_over(session)

    def _forget_if_over(self, session: str) -> None:
        """A session keeps its replicas until it has ended, and so has its last call."""
        if session not in self.sessions and session not in self.session_calls:
            for generation in self.generations:
                for seat in generation.seats.values():
                    seat.forget_session(session)

    def check_running(self) -> None:
        if self.stopping:
            raise stopping_error()

    def check_pin(self, pinned: str | None) -> None:
        """Refuse a call that names a generation which is neither live nor the candidate."""
        if pinned != self.candidate_id:
            self.check(pinned)

    def check(self, pinned: str | None) -> None:
        """Refuse a request that names another generation than the live one."""
        deployed = self.live_id
        if pinned is None or pinned == deployed:
            return
        self.refusals += 1
        if pinned == self.candidate_id:
            remedy = (
                f"Generation {pinned} is only the candidate. Until `genswap promote`, jobs and "
                "`expect` go by the live one."
            )
        elif pinned in self.was_live:
            remedy = f"Restart the host, or re-pin it to {deployed}."
        elif pinned in self.discarded:
            remedy = f"Generation {pinned} was a candidate, and was discarded. The log says why."
        else:
            remedy = f"Generation {pinned} was never live here: deploy it with `genswap deploy`."
        raise PluginBundleStaleError(
            f"The request is for generation {pinned}, but {deployed or 'none'} is live.",
            remedy,
            {"loaded": pinned, "deployed": deployed},
        )


def stopping_error() -> SupervisorUnavailableError:
    return SupervisorUnavailableError(
        "The supervisor is stopping.", "Try again once it has been started.", {"sent": False}
    )
