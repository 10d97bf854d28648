"""Where a plugin's code stands, for the warning about a drain budget."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

_OURS = os.path.dirname(__file__)
_PLUMBING = (_OURS, os.path.dirname(asyncio.__file__), threading.__file__, "<frozen")


def describe(folder: str, tasks: Iterable[asyncio.Task[Any]]) -> str:
    """The stacks that pass through the bundle in `folder`, or hold up the exit. Each once."""
    threads = {thread.ident: thread for thread in threading.enumerate()}
    found: dict[str, str] = {}
    for ident, frame in sys._current_frames().items():
        thread = threads.get(ident)
        frames = [each for each, _ in traceback.walk_stack(frame)][::-1]
        blocks_exit = thread and not thread.daemon and thread is not threading.main_thread()
        if blocks_exit or _in_bundle(frames, folder):
            found[_format(frames)] = f"Thread {thread.name if thread else ident}"
    for task in tasks:
        frames = _awaiting(task.get_coro())
        if _in_bundle(frames, folder):
            found[_format(frames)] = "Coroutine"
    return "".join(f"{title}:\n{stack}" for stack, title in found.items())


def _awaiting(coroutine: object) -> list[FrameType]:
    frames = []
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        frames.append(frame)
        coroutine = getattr(coroutine, "cr_await", None)
    return frames


def _in_bundle(frames: list[FrameType], folder: str) -> bool:
    return any(frame.f_code.co_filename.startswith(folder) for frame in frames)


def _format(frames: list[FrameType]) -> str:
    theirs = [each for each in frames if not each.f_code.co_filename.startswith(_PLUMBING)]
    summary = traceback.StackSummary.extract((each, each.f_lineno) for each in theirs or frames)
    return "".join(summary.format())
