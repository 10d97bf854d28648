"""`run --http`: /metrics, /healthz and /readyz. Each answer needs a turn of the loop."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from queue import Empty, SimpleQueue
from typing import Any

from ...protocol.errors import BadRequestError
from ...protocol.outcomes import Reason
from ..core.core import Core
from ..system.side_thread import post
from ..tasks.promises import Promise

_LOOP_PATIENCE = 5
_MOST_CONNECTIONS = 8
Page = tuple[int, bytes]


def attach(
    address: str, core: Core, loop: asyncio.AbstractEventLoop, stop_asked: Promise[Reason]
) -> None:
    try:
        from prometheus_client import CollectorRegistry, generate_latest

        from .metrics import Metrics
    except ImportError:
        raise BadRequestError(
            "--http needs prometheus-client, which is not installed.",
            f"Run `{sys.executable} -m pip install prometheus-client`; the extra `metrics` has it.",
        ) from None
    registry = CollectorRegistry()
    registry.register(Metrics(core))

    def ready() -> Page:
        live = core.routing.live_id
        if live is None or stop_asked.done:
            return 503, b"not serving\n"
        return 200, f"serving {live}\n".encode()

    pages: dict[str, Callable[[], Page]] = {
        "/metrics": lambda: (200, generate_latest(registry)),
        "/healthz": lambda: (200, b"ok\n"),
        "/readyz": ready,
    }

    def answer(path: str) -> Page:
        if path not in pages:
            return 404, f"The pages are {', '.join(pages)}.\n".encode()
        result: SimpleQueue[Page] = SimpleQueue()
        post(loop, lambda: result.put(pages[path]()))
        try:
            return result.get(timeout=_LOOP_PATIENCE)
        except Empty:
            return 503, b"the supervisor does not respond\n"

    server = _listen(address, answer)
    threading.Thread(target=server.serve_forever, args=(3600,), name="http", daemon=True).start()
    core.events.note("info", "serving_http", port=server.server_address[1])


class _BoundedServer(socketserver.ThreadingTCPServer):
    """Each connection takes a descriptor and a thread, so only a few are held at a time."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def server_activate(self) -> None:
        super().server_activate()
        self._open: list[Any] = []
        self._changed = threading.Condition()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._changed:
            if len(self._open) >= _MOST_CONNECTIONS:
                # The oldest has had its chance to ask. If it did, it still gets its answer.
                with contextlib.suppress(OSError):
                    self._open[0].shutdown(socket.SHUT_RD)
                self._changed.wait_for(lambda: len(self._open) < _MOST_CONNECTIONS)
            self._open.append(request)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        with self._changed:
            super().close_request(request)
            self._open.remove(request)
            self._changed.notify()

    def handle_error(self, request: object, client_address: object) -> None:
        pass  # A scraper that hangs up would put a traceback into the log's stream.


def _listen(address: str, answer: Callable[[str], Page]) -> socketserver.ThreadingTCPServer:
    host, _, port = address.rpartition(":")

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(_BoundedServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        if not host:
            raise ValueError("the host is missing")
        return Server((host.strip("[]"), int(port)), Handler)
    except (OSError, ValueError, OverflowError) as error:
        raise BadRequestError(
            f"--http cannot listen on {address}: {error}.",
            "Give HOST:PORT with a free port, such as 127.0.0.1:9090.",
        ) from None
