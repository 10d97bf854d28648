"""`run --listen`: a second gateway, on TCP, always behind CURVE and a list of client keys.

ZeroMQ admits every client that knows the server's public key if no authenticator is running. So
ours starts before the socket and stops after it, and each request must also carry a listed key.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import zmq
from zmq.auth.certs import load_certificate
from zmq.auth.thread import ThreadAuthenticator

from ...protocol.errors import BadRequestError, UnauthorizedError
from ..api.gateway import Authorize, Gateway
from ..model.events import Events
from ..system.router_socket import Peer
from ..system.side_thread import SideThread, post
from ..tasks.timers import Timers

ROLES = ("call", "deploy")
_RELOAD = 1.0  # The keys are read this often, so that removing one also stops its connections.
_FOR_CALLERS = {
    *("call", "start", "transform", "emit", "open_session", "end_session"),
    *("job", "jobs", "result", "cancel", "answer", "withdraw"),
    *("tools", "settings", "status", "history", "ping"),
}


class Keys:
    """The folder of `--keys`: the supervisor's own pair, and the clients that it allows."""

    def __init__(self, folder: str, loop: asyncio.AbstractEventLoop, events: Events) -> None:
        self._folder = Path(folder)
        self._loop = loop
        self._events = events
        self._roles: dict[str, str] = {}
        self.public, self.secret = _server_key(folder)

    def callback(self, domain: str, key: bytes) -> bool:
        """The authenticator calls this on its own thread, at each handshake."""
        self._reload()
        if key.decode() not in self._roles:
            post(self._loop, partial(self._events.note, "warning", "key_refused", key=key.decode()))
        return key.decode() in self._roles

    def authorize(self, peer: Peer, op: str) -> None:
        role = self._roles.get(peer.user or "")
        if role is None:
            raise UnauthorizedError("This client key is not allowed.")
        if role != "deploy" and op not in _FOR_CALLERS:
            raise UnauthorizedError(
                "This client key may only call, not deploy or administer.",
                "Use a key whose public file is in the `deploy` folder of the supervisor's keys.",
            )

    async def keep_fresh(self, timers: Timers, thread: SideThread) -> None:
        while True:
            await timers.sleep(_RELOAD)
            await thread.submit(self._reload)

    def _reload(self) -> None:
        roles = {}
        for role in ROLES:
            for path in self._folder.glob(f"{role}/*.key"):
                with contextlib.suppress(OSError, ValueError):  # What cannot be read admits nobody.
                    roles[load_certificate(path)[0].decode()] = role
        self._roles = roles


def listen(
    endpoint: str,
    keys: Keys,
    context: zmq.Context[zmq.Socket[bytes]],
    open_gateway: Callable[[zmq.Socket[bytes], str, Authorize], Gateway],
    at_exit: contextlib.ExitStack,
) -> Gateway:
    """`at_exit` unwinds in reverse, so the authenticator outlasts the gateway's socket."""
    # The default logger would print to stderr in a format of its own.
    authenticator = ThreadAuthenticator(context, log=logging.Logger("zap", logging.CRITICAL))
    authenticator.start()
    at_exit.callback(authenticator.stop)
    authenticator.configure_curve_callback("genswap", keys)
    socket = context.socket(zmq.ROUTER)
    socket.curve_server = True
    socket.curve_publickey, socket.curve_secretkey = keys.public, keys.secret
    socket.zap_domain = b"genswap"
    socket.ipv6 = "[" in endpoint
    socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 30
    try:
        return open_gateway(socket, endpoint, keys.authorize)
    except zmq.ZMQError as error:
        raise BadRequestError(
            f"{endpoint} cannot be listened on: {error.strerror}.",
            "Give tcp://ADDRESS:PORT with an address of this machine and a free port.",
        ) from None


def _server_key(folder: str) -> tuple[bytes, bytes]:
    path = Path(folder, "server.key_secret")
    with contextlib.suppress(OSError, ValueError):
        public, secret = load_certificate(path)
        if secret is not None and len(public) == len(secret) == 40:
            return public, secret
    raise BadRequestError(f"{path} is missing or damaged.", f"Run `genswap keygen {folder}`.")
