"""Where the options of a `uv run` end. What they mean is left to uv."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from ...model.launch import Invocation

# A command with any other option starts cold. `--isolated` and `--no-cache` are left out because
# they install everything anew at each start.
_FLAGS = """
    --active --all-extras --all-groups --all-packages --compile-bytecode --exact --frozen --locked
    --managed-python --module --native-tls --no-binary --no-build --no-build-isolation --no-config
    --no-default-groups --no-dev --no-editable --no-env-file --no-index --no-managed-python
    --no-progress --no-project --no-python-downloads --no-sources --no-sync --offline --only-dev
    --preview --quiet --refresh --script --system-certs --upgrade --verbose -U -m -q -qq -s -v -vv
"""
_WITH_VALUE = """
    --allow-insecure-host --cache-dir --color --config-file --config-setting --default-index
    --directory --env-file --exclude-newer --extra --extra-index-url --find-links --group --index
    --index-strategy --index-url --keyring-provider --link-mode --no-extra --no-group --only-group
    --package --prerelease --project --python --python-preference --refresh-package
    --reinstall-package --resolution --upgrade-package --with --with-editable --with-requirements
    -C -P -f -i -p -w
"""
_SOURCES = """
    --allow-insecure-host --cache-dir --config-file --default-index --extra-index-url --find-links
    --index --index-strategy --index-url --keyring-provider --native-tls --no-config --no-index
    --offline --project --system-certs -f -i
"""


class UvRun(Struct, frozen=True):
    head: tuple[str, ...]  # All the words before the command.
    command: tuple[str, ...]
    options: list[tuple[str, str]]

    def has(self, *names: str) -> bool:
        return any(name in names for name, _ in self.options)

    @property
    def names_python(self) -> bool:
        """Whether uv itself makes a command line for Python of it."""
        return self.has("-m", "--module", "-s", "--script") or self.command[0].endswith(".py")

    @property
    def sources(self) -> list[str]:
        """The options that say where packages may come from."""
        chosen = (it for it in self.options if it[0] in _SOURCES.split())
        return [word for name, value in chosen for word in (name, value) if word]

    def may_set_python_path(self, answer: Invocation) -> bool:
        """uv sets no variable that is set already, so the question's own would have hidden it."""
        named = [value for name, value in self.options if name == "--env-file"]
        named.append(answer.variables.get("UV_ENV_FILE", ""))
        names = {name for each in named for name in (each, *each.split())}
        files = (Path(answer.folder or "", name) for name in names)
        return any(file.is_file() and b"PYTHONPATH" in file.read_bytes() for file in files)


def parse(words: Sequence[str]) -> UvRun | None:
    if os.path.basename(words[0]) != "uv":
        return None
    rest, options, is_run = list(words[1:]), [], False
    while rest and (rest[0].startswith("-") or not is_run):
        name, equals, value = rest.pop(0).partition("=")
        if name == "run" and not is_run:
            is_run = True
        elif name == "--" and is_run:
            break
        elif name in _FLAGS.split():
            options.append((name, value))
        elif name in _WITH_VALUE.split() and rest:
            options.append((name, value if equals else rest.pop(0)))
        else:
            return None
    if not rest or rest[0].startswith("-") or "://" in rest[0]:
        return None  # uv reads such a script from stdin, or downloads it.
    return UvRun(tuple(words[: -len(rest)]), tuple(rest), options)


def identity_of(answer: Invocation) -> str:
    """Two answers with the same identity can stand in for each other.

    For `--with`, each run makes a temporary environment, which only points to lasting ones. Two of
    those are the same if nothing but their names differs.
    """
    described = os.fsencode(repr((answer.words[0], answer.env, answer.folder)))
    root = Path(answer.words[0]).parent.parent
    if root.name.startswith(".tmp") and not any(root.glob("lib/*/site-packages/*.dist-info")):
        for path in sorted([*root.glob("*"), *root.glob("bin/*"), *root.glob("lib/*/*/*")]):
            if path.is_symlink():
                described += os.fsencode(f"{path} {path.resolve()}")
            elif path.is_file():
                described += bytes(path) + path.read_bytes()
        described = described.replace(os.fsencode(root.name), b"")
    return hashlib.sha256(described).hexdigest()
