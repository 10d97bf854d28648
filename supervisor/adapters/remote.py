"""`run --listen`: a second gateway, on TCP, always behind CURVE and a list of client keys.

ZeroMQ admits every client that knows the server's public key if no authenticator is running. So
ours starts before the socket and stops after it, and each request must also carry a listed key.
"""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path

import zmq
from zmq.auth.certs import load_certificate
from zmq.auth.thread import ThreadAuthenticator

from ...protocol.errors import BadRequestError, UnauthorizedError
from ..api.gateway import Gateway
from ..system.router_socket import Peer
from ..system.side_thread import post
from ..tasks.promises import begin
from .attach import Parts

ROLES = ("call", "deploy")
_RELOAD = 1.0  # So that removing a key also ends what its open connections may do.
_FOR_CALLERS = {
    *("call", "start", "transform", "emit", "open_session", "end_session"),
    *("job", "jobs", "result", "cancel", "answer", "withdraw"),
    *("tools", "settings", "status", "history", "ping"),
}


def attach(parts: Parts, endpoint: str, folder: str) -> None:
    public, secret = _server_key(folder)
    keys = _Keys(Path(folder), parts)
    # The logger would print to stderr in a format of its own.
    authenticator = ThreadAuthenticator(parts.context, log=logging.Logger("zap", logging.CRITICAL))
    authenticator.start()
    parts.closers.append(authenticator.stop)
    authenticator.configure_curve_callback("genswap", keys)
    socket = parts.context.socket(zmq.ROUTER)
    socket.curve_server = True
    socket.curve_publickey, socket.curve_secretkey = public, secret
    socket.zap_domain = b"genswap"
    socket.ipv6 = "[" in endpoint
    socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 30
    try:
        gateway = Gateway(socket, endpoint, parts.bursts, parts.core, parts.control, keys.authorize)
    except zmq.ZMQError as error:
        raise BadRequestError(
            f"{endpoint} cannot be listened on: {error.strerror}.",
            "Give tcp://ADDRESS:PORT with an address of this machine and a free port.",
        ) from None
    parts.gateways.append(gateway)
    parts.log("info", "listening", endpoint=gateway.router.endpoint)
    begin(keys.keep_fresh())


class _Keys:
    def __init__(self, folder: Path, parts: Parts) -> None:
        self._folder = folder
        self._parts = parts
        self._roles: dict[str, str] = {}

    def callback(self, domain: str, key: bytes) -> bool:
        """For the authenticator, on its thread, at each handshake."""
        self._reload()
        if key.decode() not in self._roles:
            post(
                self._parts.loop,
                lambda: self._parts.log("warning", "key_refused", key=key.decode()),
            )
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

    async def keep_fresh(self) -> None:
        while True:
            await self._parts.core.timers.sleep(_RELOAD)
            await self._parts.chores.submit(self._reload)

    def _reload(self) -> None:
        roles = {}
        for role in ROLES:
            for path in self._folder.glob(f"{role}/*.key"):
                with contextlib.suppress(OSError, ValueError):  # What cannot be read admits nobody.
                    roles[load_certificate(path)[0].decode()] = role
        self._roles = roles


def _server_key(folder: str) -> tuple[bytes, bytes]:
    path = Path(folder, "server.key_secret")
    with contextlib.suppress(OSError, ValueError):
        public, secret = load_certificate(path)
        if secret is not None and len(public) == len(secret) == 40:
            return public, secret
    raise BadRequestError(f"{path} is missing or damaged.", f"Run `genswap keygen {folder}`.")
