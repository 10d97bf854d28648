"""The state folder: one owner at a time, and sockets that only its user can reach."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import stat
import time

from ...protocol import places
from ...protocol.errors import StorageFailedError
from ...protocol.files import replacing

_LONGEST_SOCKET_PATH = 100  # Linux allows 107 bytes and macOS 103.
_WARDEN_PATIENCE = 5.0


class StateFolder:
    def __init__(self, path: str) -> None:
        """Take the folder. If another supervisor has it, nothing is touched."""
        self.path = os.path.realpath(path)
        try:
            self._create()
            self._lock = self._take_lock()
            self.warden_lock = self._outwait_warden()
            self._sockets = self._socket_folder()
        except OSError as error:
            raise storage_error(error) from None
        self.endpoint = f"ipc://{self._sockets}/clients"
        self.workers_endpoint = f"ipc://{self._sockets}/workers"

    def folder(self, name: str) -> str:
        path = os.path.join(self.path, name)
        os.makedirs(path, mode=0o700, exist_ok=True)
        return path

    def publish_endpoint(self) -> None:
        path = os.path.join(self.path, places.ENDPOINT)
        with contextlib.suppress(OSError), open(path) as file:
            if file.read() == self.endpoint:
                return
        with replacing(path) as draft:
            draft.write(self.endpoint.encode())

    def release(self) -> None:
        with contextlib.suppress(OSError):
            for name in ("clients", "workers"):
                os.unlink(os.path.join(self._sockets, name))
            os.rmdir(self._sockets)
        os.ftruncate(self._lock, 0)
        os.close(self.warden_lock)
        os.close(self._lock)

    def _create(self) -> None:
        if not os.path.isdir(self.path):
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            with open(os.path.join(self.path, ".gitignore"), "w") as file:
                file.write("*\n")

    def _take_lock(self) -> int:
        lock = os.open(os.path.join(self.path, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
        if not _try_lock(lock):
            owner = os.pread(lock, 32, 0).decode(errors="replace").strip()
            os.close(lock)
            raise StorageFailedError(
                f"Another supervisor (pid {owner or 'unknown'}) is already running on {self.path}.",
                "Use `genswap deploy` to give it new code, `genswap stop` to end it, "
                "or --state to run a second one elsewhere.",
                {"path": self.path, "pid": int(owner) if owner.isdigit() else None},
            )
        os.pwrite(lock, f"{os.getpid():<16}\n".encode(), 0)
        return lock

    def _outwait_warden(self) -> int:
        """A killed supervisor's warden holds this until its workers are dead, so that no job
        can be running twice."""
        lock = os.open(os.path.join(self.path, places.WARDEN_LOCK), os.O_RDWR | os.O_CREAT, 0o600)
        deadline = time.monotonic() + _WARDEN_PATIENCE
        while not _try_lock(lock):
            if time.monotonic() > deadline:
                raise StorageFailedError(
                    f"The last supervisor's workers in {self.path} are still being ended.",
                    "Try again. If this lasts, look for a stopped `warden.py` process in `ps`.",
                )
            time.sleep(0.005)
        return lock

    def _socket_folder(self) -> str:
        folder = os.path.join(self.path, "sockets")
        if len(os.fsencode(f"{folder}/clients")) > _LONGEST_SOCKET_PATH or not folder.isascii():
            # Not $TMPDIR: the address must be the same at every start.
            shared = _private(f"/tmp/genswap-{os.getuid()}")
            folder = f"{shared}/{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]}"
        return _private(folder)


def storage_error(error: Exception) -> StorageFailedError:
    return StorageFailedError(f"The state folder cannot be used: {error}.")


def _private(folder: str) -> str:
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise PermissionError(f"{folder} is not a folder of this user's own")
    os.chmod(folder, 0o700)
    return folder


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
