"""`--build`: runs the command, and tells the files that it writes from saves made meanwhile."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
import time
from collections import Counter, deque
from typing import IO

from ...protocol.errors import DeployFailedError
from ...protocol.text import excerpt, printable
from .files import Files

# Nothing says who wrote a file. So a change during a build is taken for a save, and is built again,
# until that file has been written in this many builds, which were all that it has seen.
PROOF = 3
_ENDS = 64 * 1024  # Of a longer output, this much is kept from each end.


class Build:
    def __init__(self, command: str, timeout: float) -> None:
        self._command = command
        self._timeout = timeout
        self._sources: set[str] = set()
        self._writes: Counter[str] = Counter()
        self._left: Files | None = None  # What the last build left.
        self.log: deque[tuple[float, str]] = deque(maxlen=20)  # When each ended, and its output.

    async def run(self) -> DeployFailedError | None:
        # A pipe would stay open for as long as any daemon that the build has started.
        with tempfile.TemporaryFile() as file:
            process = await asyncio.create_subprocess_shell(
                self._command,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
            try:
                code = await asyncio.wait_for(process.wait(), self._timeout)
                fault = code and f"exited with code {code}"
                remedy = "Mend what it reports, and save again."
            except TimeoutError:
                fault = f"took longer than {self._timeout:g} s"
                remedy = "It must end by itself. If it is only slow, raise --start-timeout."
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    await process.wait()
            output = _ends_of(file).decode(errors="backslashreplace").strip()
        summary = f"The build `{self._command}` {fault or 'succeeded'}."
        said = f"{summary}\n{output}".strip()
        self.log.append((time.time(), said))
        if fault or output:
            print(printable(f"genswap: {said}"), file=sys.stderr)
        details = {"phase": "build", "traceback": excerpt(output)}
        return DeployFailedError(summary, remedy, details) if fault else None

    def saves_between(self, before: Files, after: Files, has_succeeded: bool) -> set[str]:
        """Learn from one build. Returns the changed files that are not known to be its own."""
        if self._left is not None:
            self._sources |= {path for path, _ in before.items() - self._left.items()}
        self._left = after
        written = {path for path, _ in before.items() ^ after.items()}
        self._writes.update(written)
        if has_succeeded:  # One that failed may have stopped before it came to its files.
            self._sources |= {path for path in after.keys() - written if not self._owns(path)}
        return {
            path
            for path in written
            if not self._owns(path)
            and (path not in before or path not in after or before[path][0] != after[path][0])
        }

    def _owns(self, path: str) -> bool:
        return self._writes[path] >= PROOF and path not in self._sources


def _ends_of(file: IO[bytes]) -> bytes:
    size = os.fstat(file.fileno()).st_size
    if size <= 2 * _ENDS:
        return os.pread(file.fileno(), size, 0)
    return b"\n[...]\n".join(os.pread(file.fileno(), _ENDS, at) for at in (0, size - _ENDS))
