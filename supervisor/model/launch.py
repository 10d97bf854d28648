"""Where a plugin's process comes from: the copy that it runs, and how it is started."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from ...protocol.bundle.config import Sandbox
from ...protocol.bundle.reader import Bundle, PluginSpec

# These would lead a plugin's own interpreter to the supervisor's libraries.
_SUPERVISORS_OWN = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
WHEELS_ONLY = "wheels_"  # The key of a confined plugin's environment begins with this.


class Copy(Protocol):
    """A generation's files, in a folder that workers can run from."""

    @property
    def folder(self) -> str: ...

    @property
    def bundle(self) -> Bundle: ...

    @property
    def changed(self) -> list[str]:
        """Some of the files that differ from the generation before, for the log."""

    @property
    def dropped(self) -> list[str]:
        """What the workers that it replaces wrote beside their source, unless it is large."""

    def come_after(self, other: Copy) -> None:
        """Work out `changed` for a swap in which it replaces `other`, and clear `dropped`."""

    def part_for(self, plugin: str) -> Copy:
        """The copy for a plugin with `uses`. It has no folder until the store's `repair`."""


class Invocation(Struct, frozen=True):
    """A command line, and what it starts under. The last three are as in `Launch`."""

    words: tuple[str, ...]
    env: tuple[tuple[str, str], ...]  # Where its variables differ from the supervisor's.
    folder: str | None = None
    held: str = ""
    loans: str = ""

    @property
    def variables(self) -> dict[str, str]:
        return os.environ | dict(self.env)


class Grant(Struct, frozen=True):
    """What a confined process may do with a file, or with all that is below a folder."""

    path: str  # It has no links in it.
    access: str  # `list`, `read`, `run` or `write`.


class Confinement(Struct, frozen=True, cache_hash=True):
    """A plugin's sandbox, as it is worked out for this machine."""

    table: Sandbox
    common_grants: tuple[Grant, ...]  # Every plugin has these.
    grants: tuple[Grant, ...]  # Its own, but for the one for its copy.
    # Landlock holds on to a file and not to its name. So the grants are good only for as long as
    # each of these paths leads to this inode, or for 0 to none.
    inodes: tuple[tuple[str, int], ...]
    home: str
    bytecode: str  # It has a cache of its own, since what it writes there is run.
    user_base: str | None  # Where the supervisor's `pip install --user` has put libraries.
    landlock_abi: int
    missing: tuple[str, ...]  # What only `best_effort` lets it go without.
    left_open: tuple[str, ...]  # What a newer kernel would refuse too.

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        own = {"HOME": self.home, "TMPDIR": self.home}
        libraries = {"PYTHONUSERBASE": self.user_base} if self.user_base else {}
        return own | libraries | self.table.passed_on(inherited)


class Launch(Struct, frozen=True):
    """All that is settled about a process before it is told which plugin it runs.

    Plugins whose launches are equal can use each other's spares, if they import the same
    libraries. Whatever else makes one process unfit for another plugin must be a field here.
    """

    python: str | None  # None stands for the supervisor's own interpreter.
    env: tuple[tuple[str, str], ...]
    is_warm: bool  # Whether anything may be imported ahead of the plugin.
    own_packages: tuple[str, ...]  # These names lead to the bundle, and not to libraries.
    # A helper may have the name of a standard module, which must then stay unloaded. Such a
    # plugin shares only with those that have the same helpers and the very same imports.
    shadowed: tuple[str, ...]
    # This is set if the worker runs a Python command in a fork of itself. That command's libraries
    # are known only once it has run, so the command stands in for them.
    forked_command: tuple[str, ...] = ()
    folder: str | None = None  # The working directory, if it is not the supervisor's.
    held: str = ""  # This names the run of uv that provides its environment, and must stay alive.
    loans: str = ""  # Where it borrows what a worker needs, if not from the supervisor.
    confinement: Confinement | None = None

    @property
    def interpreter(self) -> str:
        return self.python or sys.executable

    def environment(self, inherited: Mapping[str, str], programs: str | None) -> dict[str, str]:
        """The variables of the process, given those of the supervisor.

        `programs` is the `bin` of its virtual environment, if it has one of its own.
        """
        if self.confinement is not None:
            inherited = self.confinement.environment(inherited)
        # A command is promised the environment unchanged, whichever interpreter it names.
        hidden = _SUPERVISORS_OWN if self.python and not self.forked_command else ()
        variables = {key: inherited[key] for key in inherited if key not in hidden}
        if programs is not None and not self.forked_command:
            # As under `uv run`, a plugin that runs `python` or `ruff` gets its own environment's.
            variables["PATH"] = f"{programs}:{variables.get('PATH', os.defpath)}"
        return variables | dict(self.env)


def launch_of(spec: PluginSpec, bundle: Bundle, python: str | Invocation | None) -> Launch:
    shadowed = sys.stdlib_module_names.intersection(bundle.helpers)
    launch = Launch(
        python=None,
        env=tuple(sorted(spec.config.env.items())),
        is_warm=spec.config.preload is not False,
        own_packages=spec.imports.own,
        shadowed=(*sorted(shadowed), *spec.imports.leading) if shadowed else (),
    )
    if not isinstance(python, Invocation):
        return replace(launch, python=python)
    return replace(
        launch,
        python=python.words[0],
        env=python.env,
        forked_command=python.words,
        folder=python.folder,
        held=python.held,
        loans=python.loans,
    )


def environment_key(spec: PluginSpec) -> str | None:
    """The name of the environment that must be built for a plugin, if it needs one."""
    if spec.config.python or not (spec.requires or spec.requires_python):
        return None
    described = repr((sorted(spec.requires), spec.requires_python, sys.base_prefix, sys.version))
    # Either of these may choose another index, and so another package of the same name.
    variables = sorted(item for item in spec.config.env.items() if item[0].startswith("UV_"))
    if spec.uv or variables:
        described += repr((spec.uv, variables))
    kind = "" if spec.config.sandbox is None else WHEELS_ONLY
    return kind + hashlib.sha256(described.encode()).hexdigest()[:16]
