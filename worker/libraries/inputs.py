"""What imports have learned from the file system, so that a spare can tell if it still holds."""

from __future__ import annotations

import os
import re
import sys
from itertools import islice
from traceback import walk_stack

from ...protocol.system.files import Marks, mark_of
from .harmless import is_excused
from .library_files import STANDARD_FOLDER, is_standard_file

_NOT_STORED = (b"/dev/", b"/proc/", b"/sys/")
# These functions ask only where a file is, or whether. Any other may use its size or its time.
_ONLY_LOOKS = re.compile(r"l?exists|is_?(file|dir|link|symlink)|(_join)?realpath|resolve")


class Inputs:
    def __init__(self) -> None:
        self.read: Marks = {}  # Files whose contents were used, and folders that were listed.
        self.looked_at: dict[bytes, int | None] = {}  # The inode that each path led to, if any.
        # A bundle joins `sys.path` later. These are the modules and files that were sought there.
        self.sought: set[str] = set()

    def first_that_moved(self) -> bytes | None:
        """A path that now leads to another file than it did, as a link that was turned does."""
        return next((path for path, was in self.looked_at.items() if inode_of(path) != was), None)

    def forget_below(self, path: bytes) -> None:
        for noted in (self.read, self.looked_at):
            for each in [it for it in noted if (it + b"/").startswith(path + b"/")]:
                del noted[each]

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        """As the last of the finders, this is asked only for what all the others lack."""
        self.sought.add(name)

    def note_read(self, name: object, if_there: bool = False, is_folder: bool = False) -> None:
        self._note_search(name)
        path = stored(name)
        if path and path not in self.read and not (is_folder and _is_installed(path)):
            mark = mark_of(path)
            if mark or not if_there:
                self.read[path] = mark

    def note_look(self, name: object = None) -> None:
        self._note_search(name)
        path = stored(name)
        if path and not _is_installed(path) and not is_excused():
            self.looked_at.setdefault(path, inode_of(path))

    def note_stat(self, name: object = None) -> None:
        self.note_look(name)
        path = stored(name)
        # Only a folder has the entry ".", and `os.path.isfile` would come back here.
        if path and self.looked_at.get(path) and not mark_of(path + b"/.") and not is_excused():
            callers = (frame.f_code.co_name for frame, _ in walk_stack(sys._getframe(2)))
            if not any(map(_ONLY_LOOKS.fullmatch, islice(callers, 3))):
                self.note_read(path)

    def _note_search(self, name: object) -> None:
        """Whoever looks in vain among the standard library is going through `sys.path`."""
        path = os.fsdecode(absolute(name) or b"")
        if is_standard_file(path) and not mark_of(os.fsencode(path)):
            self.sought.add(path.removeprefix(f"{STANDARD_FOLDER}/").partition("/")[0])


def inode_of(path: bytes) -> int | None:
    mark = mark_of(path)
    return mark.inode if mark else None


def absolute(name: object) -> bytes | None:
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    try:
        path = os.path.abspath(os.fsencode(name))
    except (OSError, TypeError, ValueError):
        return None  # The library is about to get the same error.
    return None if b"\0" in path or b"/__pycache__" in path else path


def stored(name: object) -> bytes | None:
    """The absolute path, if it is that of an ordinary file and not of Python's own."""
    path = absolute(name)
    if path is None or is_standard_file(os.fsdecode(path)):
        return None
    return path if path.startswith(b"/dev/shm/") or not path.startswith(_NOT_STORED) else None


def _is_installed(path: bytes) -> bool:
    """Whether it is in site-packages, where `LibraryFiles` notices what is added or removed."""
    return b"-packages/" in path
