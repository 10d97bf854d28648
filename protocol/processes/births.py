"""What a template or a spare is told, so that it can get ready before it has a plugin."""

from __future__ import annotations

from msgspec import Struct

from ..messages import Load, Step


class Measuring(Struct):
    """How workers measure coverage for a test run."""

    package: str  # The `__init__.py` of the test run's own coverage, which any plugin may lack.
    copies: str  # The folder of the generations' copies.
    data_file: str  # Each worker adds a suffix to this.
    branch: bool
    concurrency: list[str]


class Ahead(Struct):
    """What a process is to load before its plugin is known."""

    steps: tuple[Step, ...]
    extras: list[str]  # Standard modules, and what the libraries load on demand.
    bundle: Load | None  # Where to find any of the bundle's own packages that are among the steps.
    is_for_command: bool = False  # If so, the libraries must not see what the worker has borrowed.


class Birth(Struct):
    """The command-line argument of a template, or of a worker in a fresh interpreter."""

    supervisor: int
    supervisor_began_ns: int
    born_ns: int  # This is the wall clock just before the interpreter was started.
    endpoint: str
    ahead: int  # The descriptor of a file with an `Ahead`, which may hold secrets.
    channel: int  # A template's socket, or a worker's black box.
    token: str  # See `families.py`.
    is_template: bool
    measuring: Measuring | None = None
    confined: tuple[int, ...] = ()  # A confined worker's link, and any ruleset of its own.
    narrows_at_load: bool = False  # See `worker/sandbox/narrowing.py`.


class Fork(Struct, tag=True):
    """To a template, with the new worker's output pipe, black box and `confined` attached."""

    token: str


class Learn(Struct, tag=True):
    """To a template, with a file attached that has a longer `Ahead`."""
