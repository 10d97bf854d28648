"""Accepts clients in ZeroMQ's place, and passes their bytes on to a private socket of ZeroMQ's.

This costs each message a detour, so it is used only under a limit of descriptors that is too low
to let ZeroMQ accept by itself. `descriptors.py` has the reason.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import threading

import zmq

from .descriptors import Descriptors

_BACKLOG = 1024
_CHUNK = 256 * 1024
_PAUSE = 0.1


class Relay:
    """It has a thread, since the last replies go out after the supervisor's loop has stopped."""

    def __init__(self, endpoint: str, private_path: str, descriptors: Descriptors) -> None:
        self._listener, self.endpoint = _listen(endpoint)
        self._listener.setblocking(False)
        self._private_path = private_path
        self._descriptors = descriptors
        self._loop = asyncio.new_event_loop()
        self._links: set[asyncio.Task[None]] = set()
        self._accepting = self._loop.create_task(self._accept())
        threading.Thread(target=self._loop.run_forever, name="relay", daemon=True).start()

    def finish(self, patience: float) -> None:
        """Pass on what ZeroMQ sent before it closed its socket."""

        async def finish() -> None:
            self._accepting.cancel()
            await asyncio.wait([self._accepting, *self._links], timeout=patience)

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()

    async def _accept(self) -> None:
        while True:
            try:
                client, _ = await self._loop.sock_accept(self._listener)
            except OSError:
                await asyncio.sleep(_PAUSE)
                continue
            if self._descriptors.take_for_connection(self, client):
                self._links.add(link := asyncio.create_task(self._link(client)))
                link.add_done_callback(self._links.discard)
            else:
                client.close()
            await asyncio.sleep(0)  # A flood of connections must not hold up the admitted ones.

    async def _link(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client, socket.socket(socket.AF_UNIX) as private:
            private.setblocking(False)
            await self._loop.sock_connect(private, self._private_path)
            requests = asyncio.create_task(self._copy(client, private))
            # This ends when ZeroMQ has closed its end, so that descriptor is free again too.
            await self._copy(private, client)
            requests.cancel()
            await asyncio.wait([requests])
        self._descriptors.give_back_connection(self, client)

    async def _copy(self, source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := await self._loop.sock_recv(source, _CHUNK):
                with contextlib.suppress(OSError):  # What a client sent before it left counts.
                    await self._loop.sock_sendall(target, data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)


def _listen(endpoint: str) -> tuple[socket.socket, str]:
    """A listening socket, and its endpoint with any wildcard filled in."""
    if (path := endpoint.removeprefix("ipc://")) != endpoint:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        return socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG), endpoint
    # Only ZeroMQ knows all the forms that its addresses take, such as the name of an interface.
    with zmq.Context() as context, context.socket(zmq.PAIR) as trial:
        trial.ipv6 = is_v6 = "[" in endpoint
        trial.bind(endpoint)
        endpoint = trial.get_string(zmq.LAST_ENDPOINT)
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    listener = socket.create_server(
        (host.strip("[]"), int(port)),
        family=socket.AF_INET6 if is_v6 else socket.AF_INET,
        backlog=_BACKLOG,
        dualstack_ipv6=is_v6,
    )
    # Each accepted connection inherits these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener, endpoint
