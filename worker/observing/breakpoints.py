"""What `breakpoint()` does in a worker, whose stdin is empty."""

from __future__ import annotations

import os
import sys
from contextvars import ContextVar
from typing import Protocol

from ...protocol import messages
from ..activity import Activity
from ..failures import Failures

current_activity: ContextVar[Activity] = ContextVar("activity")  # Only under `--debug` is it set.


class _Worker(Protocol):
    """These are set once its plugin is known, and so before any breakpoint can be reached."""

    load: messages.Load
    starting: Activity


def take_over(worker: _Worker) -> None:
    """A debugger that the user has chosen, or `PYTHONBREAKPOINT=0`, is left in charge."""
    pid, warned = os.getpid(), set[str]()

    def hook(*args: object, **options: object) -> None:
        if os.environ.get("PYTHONBREAKPOINT", "") not in ("", "pdb.set_trace"):
            sys.__breakpointhook__(*args, **options)
            return
        frame, load, starting = sys._getframe(1), worker.load, worker.starting
        place = Failures(load).relocate(f"{frame.f_code.co_filename}, line {frame.f_lineno}")
        if os.getpid() != pid:  # A plugin's own fork has no way to reach the supervisor.
            print(f"The breakpoint at {place} is ignored, in a child process.", file=sys.stderr)
        elif load.debug_folder is not None:
            from .debugger import pause  # This loads pdb, which nobody else should wait for.

            pause(frame, place, current_activity.get(starting), load)
        elif place not in warned:
            warned.add(place)
            remedy = "To pause there, start the supervisor with `genswap run --debug`."
            if load.sandbox:
                remedy = "A plugin cannot be paused in a sandbox. Debug it without one."
            starting.home.send(
                messages.Log("warning", "breakpoint_ignored", {"place": place, "remedy": remedy})
            )

    if sys.breakpointhook is sys.__breakpointhook__:
        sys.breakpointhook = hook
