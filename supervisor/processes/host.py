"""The COMMAND of `genswap run -- COMMAND`."""

from __future__ import annotations

import contextlib
import os

from ...protocol.errors import BadRequestError
from ..tasks.promises import Promise
from .children import Children


class Host:
    def __init__(
        self, command: list[str], children: Children, endpoint: str, generation: str
    ) -> None:
        environment = {**os.environ, "GENSWAP_ENDPOINT": endpoint, "GENSWAP_GENERATION": generation}
        self.exited: Promise[int] = Promise()
        self._was_told = False
        try:
            self._pid = children.spawn_host(command, environment, self.exited.keep)
        except OSError as error:
            raise BadRequestError(
                f"The host {command[0]!r} cannot be started: {error.strerror}.",
                "Check the command after `--`.",
            ) from None

    def signal(self, number: int) -> None:
        """This does nothing once it has exited."""
        if not self.exited.done:
            self._was_told = True
            with contextlib.suppress(OSError):
                os.kill(self._pid, number)

    def exit_code(self) -> int:
        """As a shell would give it. Dying of a stop that we passed on is no failure."""
        code = self.exited.value or 0
        if code >= 0:
            return code
        return 0 if self._was_told else 128 - code
