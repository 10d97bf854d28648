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
from ...protocol.system.files import replacing
from ...protocol.system.shortages import shortage_in

_LONGEST_SOCKET_PATH = 100  # Linux allows 107 bytes and macOS 103.
_WARDEN_PATIENCE = 5.0


class StateLostError(StorageFailedError):
    """Somebody has deleted or replaced the state folder under a running supervisor."""


class StateFolder:
    def __init__(self, path: str) -> None:
        """Take the folder. If another supervisor has it, nothing is touched."""
        self.path = os.path.realpath(path)
        self._claimed: dict[str, tuple[int, int] | None] = {}
        try:
            self._create()
            self._lock = self._take_lock()
            self.warden_lock = self._outwait_warden()
            self.sockets = self._socket_folder()
            self._remove_stale_sockets()
        except OSError as error:
            raise storage_error(error) from None
        self.endpoint = f"ipc://{self.sockets}/clients"
        self.workers_endpoint = f"ipc://{self.sockets}/workers"

    def folder(self, name: str) -> str:
        path = os.path.join(self.path, name)
        os.makedirs(path, mode=0o700, exist_ok=True)
        return path

    def claim(self, *paths: str) -> None:
        """Note which files these paths name. They must be open, so that no inode is reused."""
        self._claimed = self._claimed | {path: _identity(path) for path in paths}

    def check(self, *paths: str) -> None:
        """Raise if one of these claimed files, or by default any, was deleted or replaced."""
        for path in paths or self._claimed:
            if _identity(path) != self._claimed[path]:
                raise StateLostError(
                    f"The state folder has been deleted or replaced: {path} is no longer ours.",
                    "Start the supervisor again, and delete its folder only once it has stopped.",
                    {"path": self.path},
                )

    def publish_endpoint(self) -> None:
        path = os.path.join(self.path, places.ENDPOINT)
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            if file.read() == self.endpoint:
                return
        with replacing(path) as draft:
            draft.write(self.endpoint.encode())

    def release(self) -> None:
        with contextlib.suppress(OSError):
            for path, identity in self._claimed.items():
                # If the folder was deleted, another supervisor may have its sockets here by now.
                if os.path.dirname(path) == self.sockets and _identity(path) == identity:
                    os.unlink(path)
            os.rmdir(self.sockets)
        os.ftruncate(self._lock, 0)
        os.close(self.warden_lock)
        os.close(self._lock)

    def _create(self) -> None:
        if not os.path.isdir(self.path):
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            with open(os.path.join(self.path, ".gitignore"), "w") as file:
                file.write("*\n")

    def _take_lock(self) -> int:
        lock = os.open(os.path.join(self.path, places.LOCK), os.O_RDWR | os.O_CREAT, 0o600)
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
        self.claim(os.path.join(self.path, places.LOCK))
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

    def _remove_stale_sockets(self) -> None:
        """A supervisor that was killed leaves its own, and those of its relays and debuggers."""
        for name in os.listdir(self.sockets):
            path = f"{self.sockets}/{name}"
            # Clients may be waiting at theirs, which binding replaces.
            if name != "clients" and stat.S_ISSOCK(os.lstat(path).st_mode):
                os.unlink(path)

    def _socket_folder(self) -> str:
        folder = os.path.join(self.path, "sockets")
        if len(os.fsencode(f"{folder}/clients")) > _LONGEST_SOCKET_PATH or not folder.isascii():
            # Not $TMPDIR: the address must be the same at every start.
            shared = _private(f"/tmp/genswap-{os.getuid()}")
            folder = f"{shared}/{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]}"
        return _private(folder)


def storage_error(error: Exception) -> StorageFailedError:
    shortage = shortage_in(str(error))
    remedy = shortage.remedy if shortage else None
    return StorageFailedError(f"The state folder cannot be used: {error}.", remedy)


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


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
