"""Has a Python process say how it was started, before it runs any of its program.

See `../asking.py`. This may meet any version of Python 3.
"""

import os
import sys


def _as_started(what: str) -> bytes:
    """What Python itself knows of its words and variables, a `.pth` file may have changed."""
    with open("/proc/self/" + what, "rb") as file:
        return file.read()


def _answer(answer: int, leash: int) -> None:
    parts = [os.fsencode(sys.executable), os.getcwdb(), *map(_as_started, ("cmdline", "environ"))]
    os.write(answer, b"\n".join(part.hex().encode() for part in parts))
    os.write(1, b"\ngenswap-answered\n")
    os.read(leash, 1)
    os._exit(0)


def _give_way() -> None:
    """For another Python that the command runs on its way, such as a build backend's."""
    sys.path.remove(os.path.dirname(__file__))
    del sys.modules[__name__]
    __import__(__name__)  # If there is no other, `site` expects this very error.


if __name__ == "sitecustomize":
    _name, _, _descriptors = _as_started("cmdline").split(b"\0")[-2].partition(b"=")
    if _name == b"--genswap-asks":
        try:
            _answer(*map(int, _descriptors.split(b",")))
        finally:
            os._exit(1)  # `site` would print the error, and let the program run.
    _give_way()
