"""The optional adapters around the core. Each is imported only if it was asked for."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field

import zmq

from ...protocol.outcomes import Reason
from ..api.gateway import Gateway
from ..api.operations import Control
from ..core.core import Core
from ..options import Options
from ..storage.store import Store
from ..system.bursts import Bursts
from ..system.log import Log
from ..system.side_thread import Sidecar
from ..tasks.promises import Promise


@dataclass
class Parts:
    """What an adapter may use. Its `closers` run last, after the gateways have closed."""

    options: Options
    loop: asyncio.AbstractEventLoop
    bursts: Bursts
    context: zmq.Context[zmq.Socket[bytes]]
    core: Core
    store: Store
    control: Control
    log: Log
    chores: Sidecar
    gateways: list[Gateway]
    stop_asked: Promise[Reason]
    closers: list[Callable[[], object]] = field(default_factory=list)


def attach_edges(parts: Parts) -> None:
    options = parts.options
    if options.watch and options.bundle is not None:
        from . import auto_deploy as watch

        watch.attach(parts, options.bundle)
    if options.listen is not None:
        from . import remote

        remote.attach(parts, options.listen, options.keys or "")
    if options.http is not None:
        from . import probes

        probes.attach(parts, options.http)
    # Taken out of the environment, or a plugin or the host could speak in our name.
    if address := os.environ.pop("NOTIFY_SOCKET", None):
        from . import systemd

        systemd.attach(parts, address)
