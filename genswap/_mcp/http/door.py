"""Where the front listens, and who may come in. It opens before anything else is started."""

from __future__ import annotations

import hmac
import importlib.util
import ipaddress
import os
import socket
import sys
from urllib.parse import urlsplit

from ...protocol.errors import BadRequestError

PATH = "/mcp"
TOKEN_VARIABLE = "GENSWAP_MCP_TOKEN"


class Door:
    def __init__(self, address: str) -> None:
        # It is taken out, so that no supervisor, plugin, build or wrapped server inherits it.
        self._token = os.fsencode(os.environ.pop(TOKEN_VARIABLE, "")).strip()
        if importlib.util.find_spec("aiohttp") is None:
            raise BadRequestError(
                "--http needs aiohttp, which is not installed.",
                f"Run `{sys.executable} -m pip install aiohttp`; the extra `http` has it.",
            )
        _fill_standard_streams()
        try:
            self._host, family, place = _resolve(address)
            self._is_local = _is_loopback(place[0])
            if not (self._is_local or self._token):
                raise BadRequestError(
                    f"--http {address} would let other machines call these tools with no token.",
                    f"Set ${TOKEN_VARIABLE} to a long random secret, or listen on 127.0.0.1.",
                )
            self.socket = socket.create_server(place, family=family)
        except (OSError, ValueError) as error:
            raise BadRequestError(
                f"--http cannot listen on {address}: {error}.",
                "Give HOST:PORT with a free port, such as 127.0.0.1:8000. Port 0 picks one.",
            ) from None

    @property
    def url(self) -> str:
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"http://{host}:{self.socket.getsockname()[1]}{PATH}"

    def knows_host(self, header: str) -> bool:
        """A web page can point a name of its own at this machine, but not a bare address."""
        name = _name_in(f"//{header}")
        if self._is_ours(name):
            return True
        return not self._is_local and (
            _ip(name) is not None or name == socket.gethostname().lower()
        )

    def knows_origin(self, header: str) -> bool:
        return header.startswith(("http://", "https://")) and self._is_ours(_name_in(header))

    def accepts(self, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(errors="surrogateescape"), self._token)
        return not self._token or (scheme.lower() == "bearer" and is_right)

    def _is_ours(self, name: str) -> bool:
        return name in (self._host, "localhost") or _is_loopback(name)


def _resolve(address: str) -> tuple[str, socket.AddressFamily, tuple[str, int]]:
    host, _, port = address.rpartition(":")
    if not (host := host.strip("[]").lower()):
        raise ValueError("the host is missing")
    if not (port.isdecimal() and int(port) < 2**16):
        raise ValueError("the port is not a number from 0 to 65535")
    # A name may have an address of each family, and every client can reach IPv4.
    family, *_, place = min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    return host, family, (str(place[0]), int(port))


def _name_in(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    return "" if "@" in parts.netloc or parts.path else parts.hostname or ""


def _ip(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return (ip := _ip(name)) is not None and ip.is_loopback


def _fill_standard_streams() -> None:
    """If stdin is closed, the socket would get its number, and children would take it for stdin."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)
