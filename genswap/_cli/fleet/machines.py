"""The machines of one command, and how it has gone on each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from ..._client.blocking import Client
from ...protocol.errors import GenswapError, SupervisorUnavailableError
from ...protocol.results import Receipt, Status
from .. import output

Outcome = Literal["untouched", "checked", "candidate", "discarded", "live", "failed", "unknown"]
_AT_ONCE = 32


class Machine(Struct, eq=False):
    client: Client
    outcome: Outcome = "untouched"
    # These two are what it serves, as far as we know.
    generation: str | None = None
    candidate: str | None = None
    status: Status | None = None
    receipt: Receipt | None = None
    error: GenswapError | None = None

    @property
    def endpoint(self) -> str:
        return self.client._address.name

    def look(self) -> None:
        now = self.status = self.client.status()
        self.generation = now.generation
        self.candidate = now.candidate.generation if now.candidate else None

    def discard(self, expect: str | None) -> None:
        self.client.discard(expect=expect)
        self.candidate = None

    def note(self, receipt: Receipt, dry_run: bool = False) -> None:
        self.receipt = receipt
        if dry_run:
            self.outcome = "checked"
        elif receipt.canary is not None:
            self.outcome, self.candidate = "candidate", receipt.generation
        else:
            self.outcome, self.generation, self.candidate = "live", receipt.generation, None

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
        try:
            return all(list(threads.map(lambda machine: machine.attempt(step), machines)))
        except KeyboardInterrupt:
            output.say("Interrupted. Waiting for the machines that have begun.", err=True)
            raise
