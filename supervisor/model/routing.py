"""Which generations there are, and which of them takes a new request."""

from __future__ import annotations

from ...protocol.errors import (
    PluginBundleStaleError,
    PluginUnavailableError,
    SupervisorUnavailableError,
)
from ...protocol.outcomes import Reason
from .generation import Generation, Lease
from .seat import Seat
from .states import Phase


class Routing:
    def __init__(self, was_live: set[str]) -> None:
        # All that are neither retired nor rejected, oldest first.
        self.generations: list[Generation] = []
        # This is for deploys and for reports. To run something, take a `lease`.
        self.live: Generation | None = None
        self.builtins: dict[str, Seat] = {}
        self.stopping: Reason | None = None
        self.was_live = was_live  # The IDs in the history.
        self.refusals = 0
        # A hold is a client's lease, by its ID. The calls that name it stay in that generation.
        self.holds: dict[str, Lease] = {}

    @property
    def live_id(self) -> str | None:
        return self.live.id if self.live else None

    @property
    def draining(self) -> list[Generation]:
        return [each for each in self.generations if each.phase is Phase.DRAINING]

    def lease(
        self, holder: object, pinned: str | None = None, hold: str | None = None
    ) -> Lease | None:
        """Choose the generation for a request. None means that nothing has gone live yet."""
        if self.live is None:
            return None
        if pinned is not None:
            self.check(pinned)
        if hold is None:
            return self.live.lease(holder)
        if hold not in self.holds:
            why = "it was released or outlasted `retire_after`, or the supervisor was restarted"
            raise self.refuse_held(None, f"The hold {hold!r} has ended: {why}.")
        return self.holds[hold].generation.lease(holder)

    def hold(self, id: str) -> Generation:
        """Keep the live generation from retiring. No deploy waits for this."""
        self.check_running()
        if self.live is None:
            raise PluginUnavailableError("Nothing has been deployed yet.", "Deploy first.")
        self.holds[id] = self.live.lease(id)
        return self.live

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
        return [each for each in self.generations if each.seats.get(seat.name) is seat]

    def check_running(self) -> None:
        if self.stopping:
            raise stopping_error()

    def check(self, pinned: str | None) -> None:
        """Refuse a request that names another generation than the live one."""
        deployed = self.live_id
        if pinned is None or pinned == deployed:
            return
        self.refusals += 1
        if pinned in self.was_live:
            remedy = f"Restart the host, or re-pin it to {deployed}."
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
