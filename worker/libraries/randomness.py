"""Keeps what is random in a cold start random in each fork of a template.

A generator that an import made without a seed, and has not used, is seeded anew in each fork. One
that was given a seed is left alone. Anything else cannot be made anew, such as an ID that is drawn
already, so those libraries are not forked.
"""

from __future__ import annotations

import contextlib
import importlib._bootstrap
import os
import pickle
import random
import sys
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from .harmless import is_excused, is_harmless
from .taps import replaced, tapped

# The modules that have a generator of their own and a function `seed`, and how to read its state.
_GLOBAL: dict[str, Callable[[Any], object]] = {
    "random": lambda module: module.getstate(),
    "numpy.random": lambda module: pickle.dumps(module.get_state(legacy=False)),
    "torch": lambda module: module.get_rng_state().tolist(),
}


class Randomness:
    def __init__(self) -> None:
        self.is_spent = False  # Whether an import has kept something that forks would repeat.
        self._global_states: dict[str, object] = {}
        self._unseeded: dict[int, tuple[random.Random, object]] = {}

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        import tempfile  # A plugin with no libraries should not pay for this.

        seed = random.Random.seed
        load = importlib._bootstrap._find_and_load_unlocked  # type: ignore[attr-defined]

        def seed_and_note(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._check_instance(*self._unseeded.pop(id(generator), (generator, None)))
            seed(generator, a, version)
            if a is None and not is_excused():
                self._unseeded[id(generator)] = generator, random.Random.getstate(generator)

        def load_and_note(name: str, *rest: object) -> object:
            if name not in _GLOBAL and not is_harmless(name):
                return load(name, *rest)
            self._check_global_states()
            try:
                return load(name, *rest)
            finally:
                self._global_states = _global_states()

        self._global_states = _global_states()
        with (
            replaced(random.Random, "seed", seed_and_note),
            replaced(importlib._bootstrap, "_find_and_load_unlocked", load_and_note),
            tapped(os, "urandom", self.note_draw),
            tapped(random, "_urandom", self.note_draw),
            tapped(tempfile, "mktemp", self.note_draw),
            tapped(uuid, "uuid1", self.note_draw),
        ):
            yield
        self._check_global_states()
        for generator, state in self._unseeded.values():
            self._check_instance(generator, state)

    def note_draw(self, *_: object) -> None:
        self.is_spent = self.is_spent or not is_excused()

    def renew(self) -> None:
        """Call this in each fork. `random` sees to its own generator."""
        for name in self._global_states.keys() - {"random"}:
            sys.modules[name].seed()
        for generator, _ in self._unseeded.values():
            random.Random.seed(generator)

    def _check_global_states(self) -> None:
        self.is_spent |= any(
            item not in _global_states().items() for item in self._global_states.items()
        )

    def _check_instance(self, generator: random.Random, state: object) -> None:
        self.is_spent |= state is not None and random.Random.getstate(generator) != state


def _global_states() -> dict[str, object]:
    states = {}
    for name, read in _GLOBAL.items():
        with contextlib.suppress(Exception):  # It is not loaded, or only in part.
            states[name] = read(sys.modules[name])
    return states
