"""Has a Python process say how it was started, before it runs any of its program.

See `../asking.py`. This may meet any version of Python 3, at a time when not even `os` is loaded.
"""

import posix
import sys


def answer_or_give_way(module: str) -> None:
    """Call this from a stand-in for a `module` that Python imports as it starts."""
    name, _, descriptors = _as_started("cmdline").split(b"\0")[-2].partition(b"=")
    if name == b"--genswap-asks":
        try:
            _answer(*map(int, descriptors.split(b",")))
        finally:
            posix._exit(0)  # After an error too, since the program must not run.
    # This is another Python that the command runs on its way, such as a build backend's.
    sys.path.remove(__file__.rpartition("/")[0])
    del sys.modules[module]
    __import__(module)


def _answer(answer: int, leash: int) -> None:
    python = sys.executable.encode("utf-8", "surrogateescape")
    parts = [python, posix.getcwdb(), _as_started("cmdline"), _as_started("environ")]
    posix.write(answer, "\n".join(part.hex() for part in parts).encode())
    posix.write(1, b"\ngenswap-answered\n")
    posix.read(leash, 1)


def _as_started(what: str) -> bytes:
    file, content = posix.open("/proc/self/" + what, posix.O_RDONLY), b""
    for piece in iter(lambda: posix.read(file, 65536), b""):
        content += piece
    posix.close(file)
    return content
