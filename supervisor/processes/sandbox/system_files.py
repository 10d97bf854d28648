"""What ordinary programs need of the system. None of it is secret, and much of it is absent."""

from __future__ import annotations

import glob
import mimetypes
from os.path import realpath

from .installations import Needs

_READ = """
    /lib /lib64 /usr/lib /usr/lib64 /usr/share /usr/local/lib /usr/local/lib64 /usr/local/share
    /proc /dev/random /dev/urandom
    /sys/devices/system/cpu /sys/devices/system/node /sys/fs/cgroup
    /sys/kernel/mm/transparent_hugepage
    /etc/ld-musl-*.path /etc/localtime /etc/timezone /etc/locale.alias
    /etc/nsswitch.conf /etc/os-release /etc/debian_version /etc/fonts
    /etc/python3* /etc/ssl/openssl.cnf /etc/pki/tls/openssl.cnf /etc/crypto-policies
    /etc/ssl/certs /etc/ssl/cert.pem /etc/ca-certificates /etc/pki/tls/certs /etc/pki/ca-trust
"""
_WRITE = "/dev/null /dev/zero"
_RUN = "/lib*/ld-*.so*"  # The kernel runs the loader, for each program that is linked to libraries.
# The next two are looked at for each start, since a new package, user or network replaces some.
CHANGING = ["/etc/ld.so.cache", "/etc/passwd", "/etc/group"]
FOR_LOOK_UPS = [
    f"/etc/{name}"
    for name in ("resolv.conf", "hosts", "host.conf", "gai.conf", "services", "protocols")
]


def for_all() -> Needs:
    for patterns, access in ((_READ, "read"), (_WRITE, "write"), (_RUN, "run")):
        yield from ((realpath(it), access) for each in patterns.split() for it in glob.glob(each))
    yield from ((realpath(path), "read") for path in map(str, mimetypes.knownfiles))


def for_programs() -> Needs:
    """The loader is named once more, so that a swap notices when an upgrade has replaced it."""
    yield from ((realpath(path), "run") for path in ("/usr/bin/env", *glob.glob(_RUN)))
