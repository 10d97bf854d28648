"""Asks a command that is sure to start Python how it would do that, by running it.

`hook/genswap_answer.py` stops that Python before its program. So whatever the command does on its
way, such as bringing an environment up to date, is done by the command itself and by its own rules.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable

from msgspec.structs import replace

from ...model.launch import Invocation
from ...tasks.promises import Promise, first
from ...tasks.timers import Timers
from ..children import Children
from ..programs import Program

HOOK = os.path.join(os.path.dirname(__file__), "hook")
_ANSWERED = "genswap-answered"


class NoAnswerError(Exception):
    """The command has ended, or run out of time, without starting Python. The text is its own."""


class Question:
    """The command stays alive until `close`, as it would for as long as its program ran."""

    def __init__(
        self, asked: Invocation, children: Children, on_line: Callable[[str], None]
    ) -> None:
        self._asked = asked
        self._on_line = on_line
        self._answered: Promise[None] = Promise()
        with contextlib.ExitStack() as files:
            self._answer = files.enter_context(tempfile.TemporaryFile())
            theirs, ours = os.pipe()
            files.callback(os.close, ours)
            self._files = files.pop_all()
        fds = (self._answer.fileno(), theirs)
        path = asked.variables.get("PYTHONPATH")
        env = asked.variables | {"PYTHONPATH": HOOK if path is None else f"{HOOK}:{path}"}
        words = [*asked.words, f"--genswap-asks={fds[0]},{fds[1]}"]
        self._program = Program(words, env, children, self._hear, asked.folder, fds)
        os.close(theirs)
        self.exited = self._program.exited
        self.exited.then(self._exited)

    @property
    def is_open(self) -> bool:
        return not self.exited.done

    async def answer(self, timers: Timers, seconds: float) -> Invocation | None:
        """None if the answer cannot be repeated. A cancel kills the command."""
        try:
            await timers.within(seconds, first(self._answered, self.exited))
        finally:
            if not (is_answered := self._answered.done):
                is_late = self.is_open
                said = self._program.abandon()
                self.close()
        if not is_answered:
            late = f"\nIt took longer than start_timeout ({seconds:g} s)." if is_late else ""
            raise NoAnswerError(f"{said}{late}".strip())
        return self._read()

    def close(self) -> None:
        """Its Python then exits, so the command can clean up after itself."""
        self._files.close()

    def _hear(self, line: str) -> None:
        if line == _ANSWERED:
            self._answered.keep(None)
        elif line:
            self._on_line(line)

    def _exited(self, _: object) -> None:
        if self._answered.done or self._answer.closed:  # Otherwise `answer` reads its last words.
            self._program.abandon()

    def _read(self) -> Invocation | None:
        self._answer.seek(0)
        parts = (os.fsdecode(bytes.fromhex(it)) for it in self._answer.read().decode().split("\n"))
        python, folder, words, entries = parts
        variables = dict(entry.partition("=")[::2] for entry in entries.split("\0")[:-1])
        path = variables.pop("PYTHONPATH", "")
        if path != HOOK:
            variables["PYTHONPATH"] = path.replace(f"{HOOK}:", "", 1)
        # A launch can only add to the supervisor's variables.
        if not python or HOOK in variables.get("PYTHONPATH", "") or os.environ.keys() - variables:
            return None
        return replace(
            self._asked,
            words=(python, *words.split("\0")[1:-2]),
            env=tuple(sorted(variables.items() - os.environ.items())),
            folder=None if folder == os.getcwd() else folder,
        )
