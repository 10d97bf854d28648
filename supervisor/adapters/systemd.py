"""Tells systemd (`Type=notify`) when we serve, what we serve, and when we stop."""

from __future__ import annotations

import contextlib
import socket

from ..system.log import Record
from .attach import Parts


def attach(parts: Parts, address: str) -> None:
    target = f"\0{address[1:]}" if address.startswith("@") else address

    def notify(state: str) -> None:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.sendto(state.encode(), socket.MSG_DONTWAIT, target)

    def logged(record: Record) -> None:
        if record["event"] == "generation_live":
            notify(f"STATUS=Serving generation {record['generation']}")

    parts.log.followers.append(logged)
    parts.core.started.then(lambda started: None if started.error else notify("READY=1"))
    parts.stop_asked.then(lambda _: notify("STOPPING=1"))
