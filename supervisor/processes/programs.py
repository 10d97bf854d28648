"""A program that the supervisor runs to its end, such as uv."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from ..tasks.promises import Promise
from ..tasks.timers import Timers
from .children import Children
from .output import Output

_LONGEST_RUN = 1800


class Program:
    def __init__(
        self,
        command: list[str],
        env: dict[str, str],
        children: Children,
        on_line: Callable[[str], None],
        folder: str | None = None,
        keep_fds: Sequence[int] = (),
    ) -> None:
        """This starts it, and `finish` or `abandon` must follow. If it cannot, the code is 127."""
        self._children = children
        self._output: Output | None = None
        self._why_not_started = ""
        self.exited: Promise[int] = Promise()
        try:
            self._output = Output(children.loop, children.secrets, on_line)
            self._pid = children.spawn(
                command, os.environ | env, self._output, self.exited.keep, "", keep_fds, folder
            )
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            self._why_not_started = f"{command[0]} cannot be run: {cause}."
            self.exited.keep(127)

    async def finish(self, timers: Timers) -> tuple[int, str]:
        """Its exit code and its last lines of output. A cancel kills it."""
        try:
            await timers.within(_LONGEST_RUN, self.exited)
        finally:
            said = self.abandon()
        return await self.exited, said

    def abandon(self) -> str:
        """Kill it if it still runs. Returns its last lines of output."""
        if not self.exited.done:
            self._children.kill(self._pid)
        if self._output is not None:
            self._output.close()
        return self._why_not_started or (self._output.last_words() if self._output else "")
