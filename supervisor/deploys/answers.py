"""What a deploy is answered with, a receipt or an error, and what the log and `status` keep."""

from __future__ import annotations

from datetime import UTC, datetime

from ...protocol import errors
from ...protocol.errors import GenswapError
from ...protocol.results import LastDeploy, Receipt
from ..model import warnings
from ..model.events import DeployFailed, DeployWarning
from ..model.generation import Generation
from ..model.orders import Order
from ..model.ports import Ports
from ..model.routing import Routing
from .preparation import Prepared


class Answers:
    def __init__(self, ports: Ports, routing: Routing) -> None:
        self._timers = ports.timers
        self._events = ports.events
        self._routing = routing
        self.last_deploy: LastDeploy | None = None

    def receipt(
        self, order: Order, new: Generation, prepared: Prepared | None, began: float
    ) -> Receipt:
        """Make this before the switch. Its warnings go to the log too, unless it is a dry run's."""
        dropped, old = new.copy.dropped if prepared else [], self._routing.live
        said = warnings.left_out(order.left_out) + warnings.written(dropped)
        if prepared and order.kind in ("deploy", "rollback") and not order.at_start:
            said += warnings.slow_starts(prepared.workers)
        fresh = prepared.fresh if prepared else ()
        said += warnings.unenforced(fresh)
        said += warnings.source_is_writable(fresh, new.copy.bundle.root)
        said += warnings.no_longer_confined(new.seats.values(), old.seats if old else {})
        started = [seat.name for seat in fresh]
        parts = new.copy.bundle.parts
        said += [it for name in started if name in parts for it in parts[name].warnings(name)]
        if order.kind != "builtins":
            said += order.overlay.warnings(new.copy.bundle.plugins, self._routing.builtins.values())
        if (candidate := self._routing.candidate_id) not in (None, new.id):
            said.append(f"This deploy discards the candidate {candidate}.")
        for warning in () if order.dry_run else said:
            self._events.publish(DeployWarning(new.id, warning))
        names = new.copy.bundle.plugins
        before = old.copy.bundle.plugins if old else {}
        return Receipt(
            generation=new.id,
            previous=old.id if old else None,
            changed=old is None or new.id != old.id,
            started=started,
            kept=[name for name in names if name not in started],
            removed=[name for name in before if name not in names],
            added=[name for name in names if name not in before],
            breaking=prepared.breaking if prepared else [],
            swap_ms=self.milliseconds_since(began),
            warnings=said,
            canary=order.canary if prepared else None,
        )

    def milliseconds_since(self, began: float) -> float:
        return round((self._timers.now() - began) * 1000, 3)

    def note_success(self, generation: str) -> None:
        self.last_deploy = LastDeploy(True, generation, self._now())

    def failure(self, error: GenswapError, generation: str | None, record: bool) -> GenswapError:
        """The error as its client is to see it. With `record`, the log and `status` get it too."""
        serving = self._routing.live_id
        if isinstance(error, errors.DeployFailedError):
            traceback = error.details.get("traceback", "")
            error = errors.amended(error, serving=serving, traceback=traceback)
        if record and not (self._routing.stopping or isinstance(error, errors.CallCancelledError)):
            self.last_deploy = LastDeploy(False, generation, self._now(), errors.to_wire(error))
            where = map(error.details.get, ("plugin", "phase", "traceback"))
            self._events.publish(
                DeployFailed(generation, serving, error.code, error.message, error.remedy, *where)
            )
        return error

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self._timers.wall(), UTC)
