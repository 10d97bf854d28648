"""Run by path, as `python -P boot.py BIRTH PACKAGE TAG NAME=FOLDER...`, under any interpreter.

A plugin's environment need not have genswap, and any copy that it has is ignored: a worker runs
the supervisor's own. The libraries that a worker needs are borrowed from the supervisor too, if
the environment lacks them and has the same kind of Python. An empty TAG suits any kind.
"""

import importlib.machinery
import importlib.util
import sys

# Import names, and the distributions that provide them.
NEEDS = {"zmq": "pyzmq", "msgpack": "msgpack", "msgspec": "msgspec", "setproctitle": "setproctitle"}


class _Borrowed:
    def __init__(self, folders: "dict[str, str]") -> None:
        self._folders = folders

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        if name not in self._folders:
            return None
        return importlib.machinery.PathFinder.find_spec(name, [self._folders[name]])


def _refuse(cause: str) -> None:
    print(cause, file=sys.stderr)
    sys.exit(87)  # signs.UNUSABLE, which cannot be imported here.


def _origin(name: str) -> "str | None":
    spec = importlib.util.find_spec(name)
    return spec.origin if spec else None


def _boot(birth: str, package: str, tag: str, *loans: str) -> None:
    lacking = [name for name in NEEDS if importlib.util.find_spec(name) is None]
    if tag in ("", importlib.machinery.EXTENSION_SUFFIXES[0]):
        sys.meta_path.append(_Borrowed(dict(loan.split("=", 1) for loan in loans)))
    missing = [NEEDS[name] for name in lacking if importlib.util.find_spec(name) is None]
    if missing:
        command = f"{sys.executable} -m pip install {' '.join(missing)}"
        _refuse(f"its environment lacks what a worker needs; run `{command}`")
    borrowed = {name: _origin(name) for name in lacking}
    if _origin("genswap") != package:
        borrowed["genswap"] = package
    spec = importlib.util.spec_from_file_location("genswap", package)
    assert spec is not None and spec.loader is not None
    module = sys.modules["genswap"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    importlib.import_module("genswap.worker.children").borrowed.update(borrowed)
    template = importlib.import_module("genswap.worker.warm.template")
    if birth:
        template.main(birth)


if __name__ == "__main__":
    _boot(*sys.argv[1:])
