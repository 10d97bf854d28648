"""Tells systemd (`Type=notify`) when we serve, what we serve, and when we stop."""

from __future__ import annotations

import contextlib
import socket

from ...protocol.outcomes import Reason
from ..core.core import Core
from ..model.events import GenerationLive
from ..tasks.promises import Promise


def attach(address: str, core: Core, stop_asked: Promise[Reason]) -> None:
    target = f"\0{address[1:]}" if address.startswith("@") else address

    def notify(state: str) -> None:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.sendto(state.encode(), socket.MSG_DONTWAIT, target)

    core.events.subscribe(
        GenerationLive, lambda live: notify(f"STATUS=Serving generation {live.generation}")
    )
    core.started.then(lambda started: None if started.error else notify("READY=1"))
    stop_asked.then(lambda _: notify("STOPPING=1"))
