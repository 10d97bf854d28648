"""Starts a process in its sandbox, and gives each worker's process what is its alone."""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ....protocol.processes import families
from ....protocol.system.files import nameless_file
from ...model.launch import Confinement
from .kernel import BINDS_ALL_THREADS, this_kernel

_CONFINE = os.path.join(os.path.dirname(__file__), "confine.py")


class Start(NamedTuple):
    command: Sequence[str]
    variables: Mapping[str, str]
    fds: Sequence[int]


@contextlib.contextmanager
def confined(start: Start, confinement: Confinement, copies: str, token: int) -> Iterator[Start]:
    """The same start by way of `confine.py`. Spawn it within the block.

    A template's workers run from copies that do not exist yet, so it may read all of `copies`.
    """
    if sys.platform != "linux":  # Only `best_effort` comes this far.
        yield start
        return
    with contextlib.ExitStack() as opened:
        fds, ruleset_fd, program = [*start.fds], None, b""
        if confinement.landlock_abi:
            from . import rulesets  # These two need what only Linux has.

            ruleset = opened.enter_context(rulesets.ruleset_of(confinement, copies))
            fds.append(ruleset_fd := ruleset.fileno())
        if this_kernel().has_seccomp:
            from . import syscalls

            program = syscalls.program(allows_udp=bool(confinement.table.connect))
        mark = (families.RLIMIT_CONFINED, token)
        order = (list(start.command), dict(start.variables), mark, ruleset_fd, program)
        # The variables may be secrets, and any process can read another's command line.
        opened.callback(os.close, fd := nameless_file(marshal.dumps(order)))
        yield Start([sys.executable, "-I", "-S", _CONFINE, str(fd)], os.environ, [*fds, fd])


def narrows_at_load(confinement: Confinement) -> bool:
    return confinement.landlock_abi >= BINDS_ALL_THREADS


@contextlib.contextmanager
def own_ruleset(confinement: Confinement, copies: str) -> Iterator[list[int]]:
    """The descriptor of one worker's second layer, if any. See `worker/sandbox/narrowing.py`."""
    if not confinement.landlock_abi:
        yield []
        return
    from . import rulesets

    with rulesets.ruleset_of(confinement, None if narrows_at_load(confinement) else copies) as made:
        yield [made.fileno()]
