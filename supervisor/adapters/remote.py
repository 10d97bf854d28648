"""`run --listen`: a second gateway, on TCP, always behind CURVE and a list of client keys.

ZeroMQ admits every client that knows the server's public key if no authenticator is running. So
ours starts before the socket and stops after it, and each request must also carry a listed key.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import zmq
from zmq.auth.certs import load_certificate
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from ...protocol.errors import BadRequestError, UnauthorizedError
from ...protocol.results import Finding
from ..api.gateway import Authorize
from ..model.events import Events
from ..system.router_socket import Peer
from ..system.side_thread import SideThread, post
from ..tasks.timers import Timers

ROLES = ("call", "deploy")
_RELOAD = 1.0  # The keys are read this often, so that removing one also stops its connections.
_LARGEST_KEY_FILE = 64 * 1024
_KEY_REMEDY = "It admits nobody. Copy the public key again, or delete the file."
_FOR_CALLERS = {
    *("call", "start", "transform", "emit", "open_session", "end_session"),
    *("job", "jobs", "result", "cancel", "answer", "withdraw", "hold", "release"),
    *("tools", "settings", "status", "history", "ping", "attempt", "confirm", "abandon"),
}


class Keys:
    """The folder of `--keys`: the supervisor's own pair, and the clients that it allows."""

    def __init__(self, folder: str, loop: asyncio.AbstractEventLoop, events: Events) -> None:
        self._folder = Path(folder)
        self._loop = loop
        self._events = events
        self._roles: dict[str, str] = {}
        self._reading = threading.Lock()  # An earlier reading must not undo a revocation.
        self._unusable: list[str] = []
        self.public, self.secret = _server_key(folder)
        self._reload()

    def callback(self, domain: str, key: bytes) -> bool:
        """The authenticator calls this on its own thread, at each handshake."""
        self._reload()
        if key.decode() not in self._roles:
            post(self._loop, partial(self._events.note, "warning", "key_refused", key=key.decode()))
        return key.decode() in self._roles

    def authorize(self, peer: Peer, op: str) -> None:
        if op == "taken":
            return  # It is about a stream that was allowed, and a refusal would only stall that.
        role = self._roles.get(peer.user or "")
        if role is None:
            raise UnauthorizedError("This client key is not allowed.")
        if role != "deploy" and op not in _FOR_CALLERS:
            raise UnauthorizedError(
                "This client key may only call, not deploy or administer.",
                "Use a key whose public file is in the `deploy` folder of the supervisor's keys.",
            )

    def findings(self) -> list[Finding]:
        return [Finding("keys", False, f"{it} holds no key.", _KEY_REMEDY) for it in self._unusable]

    async def keep_fresh(self, timers: Timers, thread: SideThread) -> None:
        while True:
            await timers.sleep(_RELOAD)
            await thread.submit(self._reload)

    def _reload(self) -> None:
        with self._reading:
            roles, unusable = {}, []
            for role in ROLES:
                for path in _key_files(self._folder / role):
                    if (pair := _read_key(path)) is not None:
                        roles[pair[0].decode()] = role
                    else:
                        unusable.append(str(path))
            for file in set(unusable).difference(self._unusable):
                note = partial(self._events.note, "warning", "key_unusable", file=file)
                post(self._loop, partial(note, remedy=_KEY_REMEDY))
            self._roles, self._unusable = roles, unusable


def listen(
    endpoint: str,
    keys: Keys,
    context: zmq.Context[zmq.Socket[bytes]],
    open_gateway: Callable[[zmq.Socket[bytes], str, Authorize], str],
    at_exit: contextlib.ExitStack,
) -> str:
    """Returns the endpoint. `at_exit` unwinds in reverse, so the authenticator outlasts it."""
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
    except (zmq.ZMQError, OSError) as error:
        raise BadRequestError(
            f"{endpoint} cannot be listened on: {error.strerror}.",
            "Give tcp://ADDRESS:PORT with an address of this machine and a free port.",
        ) from None


def _server_key(folder: str) -> tuple[bytes, bytes]:
    path = Path(folder, "server.key_secret")
    public, secret = _read_key(path) or (b"", None)
    if secret is not None:
        return public, secret
    raise BadRequestError(f"{path} is missing or damaged.", f"Run `genswap keygen {folder}`.")


def _key_files(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if path.suffix == ".key"]
    except OSError:
        return []  # A folder that cannot be read admits nobody.


def _read_key(path: Path) -> tuple[bytes, bytes | None] | None:
    """The public key in a file and any secret one, or None if anything is wrong with it."""
    # pyzmq's parser raises several kinds of error, and no file may keep the others from being read.
    with contextlib.suppress(Exception):
        if path.is_file() and path.stat().st_size <= _LARGEST_KEY_FILE:  # A FIFO would block.
            public, secret = load_certificate(path)
            if all(len(z85.decode(key)) == 32 for key in (public, secret) if key is not None):
                return public, secret
    return None
