"""`--build`: runs the command, and keeps what it says."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
import time
from collections import deque
from typing import IO

from ...protocol.errors import DeployFailedError
from ...protocol.text import excerpt, printable

_SECOND = 1.02  # The clock of a file system runs a little behind.
_ENDS = 64 * 1024  # Of a longer output, this much is kept from each end.


class Build:
    def __init__(self, command: str, timeout: float) -> None:
        self._command = command
        self._timeout = timeout
        self.log: deque[tuple[float, str]] = deque(maxlen=20)  # When each ended, and its output.

    async def await_new_second(self) -> None:
        """Python would take output of the same size and second for what it has compiled before."""
        if self.log:
            await asyncio.sleep(min(int(self.log[-1][0]) + _SECOND - time.time(), _SECOND))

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


def _ends_of(file: IO[bytes]) -> bytes:
    size = os.fstat(file.fileno()).st_size
    if size <= 2 * _ENDS:
        return os.pread(file.fileno(), size, 0)
    return b"\n[...]\n".join(os.pread(file.fileno(), _ENDS, at) for at in (0, size - _ENDS))
