"""A plugin's grants as a Landlock ruleset, which refuses all that it has no rule for."""

from __future__ import annotations

import contextlib
import os
import stat

import landlockpy
from landlockpy import AccessFS, AccessNet, Ruleset

from ...model.launch import Confinement

_READ = AccessFS.READ_FILE | AccessFS.READ_DIR
_ON_FILES = AccessFS.WRITE_FILE | AccessFS.TRUNCATE | AccessFS.IOCTL_DEV
_ON_FOLDERS = (
    (AccessFS.MAKE_REG | AccessFS.MAKE_DIR | AccessFS.MAKE_SYM | AccessFS.MAKE_FIFO)
    | (AccessFS.REMOVE_FILE | AccessFS.REMOVE_DIR)
    | AccessFS.REFER
)
_RIGHTS = {
    "list": AccessFS.READ_DIR,
    "read": _READ,
    "run": _READ | AccessFS.EXECUTE,
    "write": _READ | _ON_FILES | _ON_FOLDERS,
}
_DNS, _ANY_FREE_PORT = 53, 0


def ruleset_of(confinement: Confinement, copies: str | None) -> Ruleset:
    """`copies` is the folder of the generations' copies, if it is to allow them all."""
    abi, ports = confinement.landlock_abi, confinement.table.connect
    ruleset = Ruleset(
        handled_fs=landlockpy.fs_for_abi(abi),
        handled_net=landlockpy.net_for_abi(abi),
        scoped=landlockpy.scope_for_abi(abi),
    )
    for grant in (*confinement.common_grants, *confinement.grants):
        _allow(ruleset, grant.path, grant.access)
    if copies is not None:
        _allow(ruleset, copies, "run")
    for port in ports:
        ruleset.allow_port(port, AccessNet.CONNECT_TCP)
    if ports:  # A long answer to a look-up comes over TCP.
        ruleset.allow_port(_DNS, AccessNet.CONNECT_SEND_UDP | AccessNet.CONNECT_TCP)
        ruleset.allow_port(_ANY_FREE_PORT, AccessNet.BIND_UDP)
    return ruleset


def _allow(ruleset: Ruleset, path: str, access: str) -> None:
    """A path gets no rule if it is gone, or if a link has been put in it since it was judged."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            rights, opened = _RIGHTS[access], f"/proc/self/fd/{fd}"
            if not stat.S_ISDIR(mode := os.fstat(fd).st_mode):
                rights &= ~(_ON_FOLDERS | AccessFS.READ_DIR)
            if os.readlink(opened) == path and not stat.S_ISLNK(mode):
                ruleset.allow_path(opened, rights)
        finally:
            os.close(fd)
