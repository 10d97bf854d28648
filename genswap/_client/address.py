"""Finds the supervisor that a client is meant for."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import socket

from ..protocol import places
from ..protocol.errors import SupervisorUnavailableError, UnauthorizedError

StrPath = str | os.PathLike[str]


class Address:
    def __init__(
        self, given: StrPath | None, key: StrPath | None, server_key: StrPath | None
    ) -> None:
        environ = os.environ
        target = os.fspath(
            given
            or environ.get("GENSWAP_ENDPOINT")
            or environ.get("GENSWAP_STATE")
            or places.DEFAULT_STATE
        )
        self.state = None if "://" in target else os.path.abspath(target)
        self.name = self.state or target
        self.is_remote = target.startswith("tcp://")
        self._key = key or environ.get("GENSWAP_KEY")
        self._server_key = server_key or environ.get("GENSWAP_SERVER_KEY")

    def endpoint(self) -> str:
        if self.state is None:
            return self.name
        try:
            with open(os.path.join(self.state, places.ENDPOINT), errors="replace") as file:
                return file.read().strip()
        except OSError as error:
            absent = isinstance(error, FileNotFoundError)
            cause = "" if absent else f" ({error.strerror})"
            raise self.unavailable(f"No supervisor is running at {self.name}{cause}.") from None

    def variables(self) -> dict[str, str]:
        """The environment under which a child process finds the same supervisor."""
        found = {"GENSWAP_ENDPOINT": self.endpoint()}
        for name, key in (("GENSWAP_KEY", self._key), ("GENSWAP_SERVER_KEY", self._server_key)):
            if key is not None:  # A server's key may be given as itself, and not as a file.
                found[name] = os.path.abspath(key) if os.path.exists(key) else os.fspath(key)
        return found

    def has_local_listener(self) -> bool:
        """ZeroMQ reports a socket whose queue is full just as it does one that nobody holds."""
        with contextlib.suppress(OSError, SupervisorUnavailableError):
            scheme, _, path = self.endpoint().partition("://")
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                return scheme == "ipc" and probe.connect_ex(path) in (0, errno.EAGAIN)
        return False

    def unavailable(self, message: str, sent: bool = False) -> SupervisorUnavailableError:
        remedy = "Check whether the request had its effect. `genswap logs` says what happened."
        return SupervisorUnavailableError(message, remedy if sent else None, {"sent": sent})

    def unanswering(self, sent: bool = True) -> SupervisorUnavailableError:
        """For a supervisor that holds its socket open and says nothing, as a frozen one does."""
        # An endpoint on this machine mostly lies two levels down in its state folder.
        state = self.state or os.path.normpath(f"{self.name.removeprefix('ipc://')}/../..")
        pid = None if self.is_remote else places.owner(state)
        if pid is None:
            return SupervisorUnavailableError(
                f"The supervisor at {self.name} does not answer.",
                "Check the link to it, and whether its process is frozen.",
                {"sent": sent},
            )
        return SupervisorUnavailableError(
            f"A supervisor (pid {pid}) is running at {self.name}, but it does not answer.",
            f"If it is suspended, `kill -CONT {pid}` wakes it. If not, kill and restart it.",
            {"sent": sent, "pid": pid},
        )

    def keys(self) -> tuple[bytes, bytes, bytes]:
        """Our public and secret key, and the server's public one."""
        from zmq.auth.certs import load_certificate

        remedy = "Give the file that `genswap keygen --client` made, as --key or $GENSWAP_KEY."
        if not self._key:
            raise UnauthorizedError(f"{self.name} needs a client key.", remedy)
        try:
            public, secret = load_certificate(self._key)
            server = os.fspath(self._server_key or "")
            if os.path.isfile(server):
                server = load_certificate(server)[0].decode()
            elif not server:
                with open(self._key) as file:
                    noted = re.search(r"(?m)^\s*server = (\S{40})\s*$", file.read())
                server = noted[1] if noted else ""
        except (OSError, ValueError, IndexError) as error:  # The last is for a line with no `=`.
            raise UnauthorizedError(f"A key cannot be read: {error}.", remedy) from None
        if secret is None:
            raise UnauthorizedError(f"{os.fspath(self._key)} holds no secret key.", remedy)
        if len(server) != 40:
            raise UnauthorizedError(
                "The supervisor's public key is missing or malformed.",
                "Give its server.key file as --server-key or $GENSWAP_SERVER_KEY.",
            )
        return public, secret, server.encode()
