"""The machines of one command, and how it has gone on each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from ..._client.blocking import Client
from ...protocol.errors import GenswapError, SupervisorUnavailableError
from ...protocol.results import Receipt, Status

_AT_ONCE = 32


class Machine(Struct, eq=False):
    client: Client
    outcome: Literal["untouched", "checked", "candidate", "discarded", "live", "failed"] = (
        "untouched"
    )
    generation: str | None = None  # The live one, as last seen.
    status: Status | None = None
    receipt: Receipt | None = None
    error: GenswapError | None = None

    @property
    def endpoint(self) -> str:
        return self.client._address.name

    @property
    def candidate(self) -> str | None:
        """The one that it had when it was last looked at."""
        return self.status.candidate.generation if self.status and self.status.candidate else None

    def look(self) -> None:
        self.status = self.client.status()
        self.generation = self.status.generation

    def note(self, receipt: Receipt, dry_run: bool = False) -> None:
        self.receipt = receipt
        if dry_run:
            self.outcome = "checked"
        elif receipt.canary is not None:
            self.outcome = "candidate"
        else:
            self.outcome, self.generation = "live", receipt.generation

    def attempt(self, step: Callable[[Machine], object]) -> bool:
        try:
            step(self)
        except GenswapError as error:
            self.outcome, self.error = "failed", self.error or error
            if isinstance(error, SupervisorUnavailableError):
                self.generation = None  # The request may have had its effect.
            return False
        return True


def on_each(machines: Sequence[Machine], step: Callable[[Machine], object]) -> bool:
    """Take a step on all at once, and say whether it has worked on each.

    After Ctrl-C this still waits for those that have begun, so that their outcomes are known.
    """
    from concurrent.futures import ThreadPoolExecutor  # A deploy to one machine must start quickly.

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        return all(list(threads.map(lambda machine: machine.attempt(step), machines)))
