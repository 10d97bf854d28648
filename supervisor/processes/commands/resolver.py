"""Follows a command through uv, shims and shebangs to the Python program that it runs.

This is done anew for each start, and nothing of an earlier answer is trusted. Whatever is not sure
to be a Python program is left alone, and starts cold.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from msgspec.structs import replace

from ....protocol.bundle.config import python_command
from ....protocol.bundle.reader import PluginSpec
from ....protocol.bundle.requirements import block_of
from ....protocol.system.files import head_of
from ...model.events import Events
from ...model.launch import Copy, Invocation
from ...tasks.promises import Promise, every
from ...tasks.timers import Timers
from ..booting import check_version
from ..children import Children
from ..failures import failure
from . import uv_run
from .asking import HOOK, NoAnswerError, Question

_BUNDLE = "{bundle}"
_MOST_STEPS = 5
# pip and uv write this in place of a shebang that would be too long, or would have a space.
_TRAMPOLINE = re.compile(rb"""#!/bin/sh\n'''exec' .*python[\d.]*["']? "\$0" "\$@"\n""")
_SHEBANG = re.compile(rb"#![ \t]*(?:(?:/usr)?/bin/env +(?:-S +([\w ./=-]+)|(\S+))|(/\S+))[ \t]*\n")
# A run of uv that is kept alive, and what it answered.
Held = dict[str, tuple[Question, Invocation]]


class Resolver:
    def __init__(self, children: Children, timers: Timers, events: Events) -> None:
        self._children = children
        self._timers = timers
        self._events = events
        self._held: Held = {}  # By identity. The one that was last wanted is last.

    async def resolve(self, spec: PluginSpec, copy: Copy) -> Invocation | None:
        """`python FILE` or `python -m MODULE`. Raises if uv cannot provide the environment."""
        if ":" in HOOK:
            return None  # A `PYTHONPATH` cannot name such a folder, so no command can be asked.

        def log(line: str) -> None:
            self._events.note("info", "output", plugin=spec.name, text=line)

        given = spec.config.command or []
        words = tuple(word.replace(_BUNDLE, copy.folder) for word in given)
        found: Invocation | None = Invocation(words, tuple(sorted(spec.config.env.items())))
        search = _Search(spec, copy, self._held, self._children, self._timers, log)
        with contextlib.suppress(OSError):  # A cold start meets the same, and reports it.
            for _ in range(_MOST_STEPS):
                if found is None or (path := _which(found)) is None:
                    break
                head = head_of(os.path.join(found.folder or "", path))
                if python_command(found.words) and not head.startswith(b"#!"):
                    python = os.path.abspath(os.path.join(found.folder or "", path))
                    # The next generation has another copy, and must have the same launch.
                    rest = (word.replace(copy.folder, _BUNDLE) for word in found.words[1:])
                    return replace(found, words=(python, *rest))
                found = await search.step(found, path, head)
        return None

    def release(self, in_use: Collection[str]) -> None:
        """End the other runs of uv. The last stays, since a restart may be about to use it."""
        for identity in list(self._held)[:-1]:
            if identity not in in_use:
                self._held.pop(identity)[0].close()

    def close(self) -> Promise[None]:
        """Kept once each run of uv has removed its temporary environment, and exited."""
        questions = [question for question, _ in self._held.values()]
        for question in questions:
            question.close()
        return every(question.exited for question in questions)


class _Search:
    def __init__(
        self,
        spec: PluginSpec,
        copy: Copy,
        held: Held,
        children: Children,
        timers: Timers,
        log: Callable[[str], None],
    ) -> None:
        self._spec = spec
        self._copy = copy
        self._held = held
        self._children = children
        self._timers = timers
        self._log = log

    async def step(self, at: Invocation, path: str, head: bytes) -> Invocation | None:
        """What it starts in turn. Its program is the file `path`, which begins with `head`."""
        if self._spec.config.sandbox is not None:
            return _through_shebang(at, path, head)  # Asking would run it outside its sandbox.
        if (run := uv_run.parse(at.words)) is not None:
            return await self._through_uv(at, run) if self._may_ask(at, run) else None
        if python_command(at.words):
            # This is a shim, such as pyenv's. Nothing says what it does, so it gets no program.
            answer = await self._ask_once(replace(at, words=(at.words[0], "-c", "")))
            if answer is None or answer.words[1:] != ("-c", ""):
                return None
            return replace(answer, words=(answer.words[0], *at.words[1:]))
        if _TRAMPOLINE.match(head):
            return await self._ask_once(at)
        return _through_shebang(at, path, head)

    def _may_ask(self, at: Invocation, run: uv_run.UvRun) -> bool:
        """An environment that belongs to a generation's copy could never be used twice."""
        folder, target = self._copy.folder, Path(run.command[0])
        if at.held or any(folder in word for word in run.head):
            return False
        return not (target.is_relative_to(folder) and block_of(target.read_bytes()))

    async def _through_uv(self, at: Invocation, run: uv_run.UvRun) -> Invocation | None:
        is_python = run.names_python or (run.command[0] == "python" and python_command(run.command))
        # Any other name is looked up on the `PATH` that uv makes, so that is asked for first.
        words = at.words if is_python else (*run.head, "python", "-c", "")
        question = Question(replace(at, words=words), self._children, self._log)
        with contextlib.ExitStack() as stack:
            stack.callback(question.close)
            check_version()  # The launch needs this, and here it costs no time.
            try:
                answer = await question.answer(self._timers, self._copy.bundle.config.start_timeout)
            except NoAnswerError as error:
                said = str(error) or "uv ended without a word."
                raise failure(self._spec, said, "Correct what uv reports.", said) from None
            if answer is None or run.may_set_python_path(answer):
                return None
            # uv would prefer a folder of that name to a program that it has not installed.
            if not is_python and os.path.isdir(os.path.join(answer.folder or "", run.command[0])):
                scripts = os.path.dirname(answer.words[0])
                if not os.path.isfile(os.path.join(scripts, run.command[0])):
                    return None
            holder, held = self._hold(question, answer)
            if holder is question:
                stack.pop_all()
        return replace(held, words=(held.words[0], *answer.words[1:]) if is_python else run.command)

    def _hold(self, question: Question, answer: Invocation) -> tuple[Question, Invocation]:
        """An earlier run that has answered the same is preferred, since its template is warm."""
        identity = uv_run.identity_of(answer)
        earlier = self._held.pop(identity, None)
        if earlier and not (earlier[0].is_open and os.path.exists(earlier[1].words[0])):
            earlier[0].close()
            earlier = None
        self._held[identity] = earlier or (question, replace(answer, held=identity))
        return self._held[identity]

    async def _ask_once(self, at: Invocation) -> Invocation | None:
        question = Question(at, self._children, self._log)
        with contextlib.closing(question), contextlib.suppress(NoAnswerError):
            return await question.answer(self._timers, self._copy.bundle.config.start_timeout)
        return None


def _through_shebang(at: Invocation, path: str, head: bytes) -> Invocation | None:
    if shebang := _SHEBANG.match(head):
        interpreter = os.fsdecode(b"".join(shebang.groups(b""))).split()
        return replace(at, words=(*interpreter, path, *at.words[1:]))
    return None


def _which(at: Invocation) -> str | None:
    """As the program would be told its own name."""
    name = at.words[0]
    if "/" in name:
        return name if shutil.which(os.path.join(at.folder or "", name)) else None
    places = os.get_exec_path(at.variables)
    paths = (os.path.join(place or ".", name) for place in places)
    return next((it for it in paths if shutil.which(os.path.join(at.folder or "", it))), None)
