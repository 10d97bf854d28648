"""The files of a generation: which ones count, and the ID that they hash to."""

from __future__ import annotations

import errno
import hashlib
import itertools
import operator
import os
import stat
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from .. import places
from ..errors import BundleInvalidError
from ..system.shortages import shortage_in
from . import config, manifest
from .exclusion import Exclusion, has_dot_name, is_settings_file
from .listing import File, Files, Listing

MAX_FILES = 20_000
MAX_BYTES = 512 * 1024 * 1024
SMALL_BYTES = 1024 * 1024
MOST_IN_MEMORY = 8 * 1024 * 1024  # No more of a bundle's small files is held at a time.

_NAME_A_FOLDER = "Name a folder of plugins that the supervisor can read; `genswap init` makes one."
_LEFT_OUT = frozenset({"__pycache__", "node_modules", manifest.FILE})
_MARKS = frozenset({"pyvenv.cfg", "conda-meta", places.WARDEN_LOCK})
_LEFT_OUT_ENDINGS = (".pyc", "~", ".swp")


Signature = tuple[int, int, int, int]
# This is what changes whenever a file does. No program can set a ctime back.
signature: Callable[[os.stat_result], Signature] = operator.attrgetter(
    "st_ctime_ns", "st_mtime_ns", "st_ino", "st_size"
)
_size_in = operator.itemgetter(3)
# The signatures of the files that count, by the prefix of their folder and then by name.
_Seen = dict[str, dict[str, Signature]]
_UNSETTLED = (0, 0, 0, -1)  # No file has this one, so the next scan reads that file again.


class Tree(Struct):
    """A folder as it was read. `contents` has some of the small files that it opened, by digest."""

    root: str
    generation: str
    files: Files
    contents: dict[str, bytes]
    left_out: list[str] = []  # The `.env` files that it has, and of which `exclude` says nothing.
    from_outside: frozenset[str] = frozenset()  # The files that a link has brought from elsewhere.


def is_settled(status: os.stat_result, now_ns: int) -> bool:
    """Whether the file system's clock has ticked since, so that another write would show."""
    tick_ns = 50_000_000 if status.st_ctime_ns % 10**9 else 2 * 10**9
    return now_ns - status.st_ctime_ns > tick_ns


def left_out(name: str) -> bool:
    return name[0] == "." or is_never_included(name)


def is_never_included(name: str) -> bool:
    return (
        name in _LEFT_OUT
        or name in (".", "..")
        or name.endswith(_LEFT_OUT_ENDINGS)
        or name[0] == name[-1] == "#"
    )


def is_marked(names: list[str]) -> bool:
    """Whether a folder that holds these is a virtual environment or a state folder."""
    return not _MARKS.isdisjoint(names)


def check_limits(root: str, count: int, size: int) -> None:
    if count > MAX_FILES or size > MAX_BYTES:
        limit = f"{MAX_FILES:,} files" if count > MAX_FILES else "512 MiB"
        raise BundleInvalidError(
            f"{root} holds more than {limit}.",
            f"List what the plugins do not need under `exclude` in {config.FILE}.",
            {"path": root},
        )


class Scanner:
    """Reads folders. A file that is as it was at the last read costs a stat and no more."""

    def __init__(self, private: Sequence[str] = ()) -> None:
        """The `private` files are left out of any folder, and so are links to them.

        Only with those does a tree have `from_outside`, since only an overlay cares about that.
        """
        self._private = private
        self._outside: frozenset[str] = frozenset()
        self._root = ""
        self._files = Listing()
        self._seen: _Seen = {}
        self._seen_under: Exclusion | None = None
        self._exclusion: tuple[bytes, Exclusion | None] = (b"", None)

    def scan(self, path: str, now_ns: int) -> Tree:
        """`now_ns` is the wall clock, which tells how recently each file changed."""
        root = os.path.realpath(path)
        try:
            if not stat.S_ISDIR(os.stat(root).st_mode):
                raise NotADirectoryError(errno.ENOTDIR, "a bundle is a folder", path)
            exclusion = self._read_exclusion(root)
            if self._private and root != self._root:
                # A file that lay inside the last root may lie outside this one, so all are read.
                self._root = root
                self._seen = {at: dict.fromkeys(it, _UNSETTLED) for at, it in self._seen.items()}
            # What counted under other patterns must be judged again.
            found = _find(root, exclusion, self._seen if exclusion is self._seen_under else {})
            if self._private:
                found.leave_out(root, self._private)
            tree = self._hash(root, found, now_ns)
            self._seen_under = exclusion
        except OSError as error:
            culprit, shortage = error.filename or path, shortage_in(error.strerror or "")
            raise BundleInvalidError(
                f"{culprit} cannot be read: {error.strerror}.",
                shortage.remedy if shortage else _NAME_A_FOLDER,
                {"path": culprit},
            ) from None
        return tree

    def _read_exclusion(self, root: str) -> Exclusion | None:
        path = f"{root}/{config.FILE}"
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            data = file.read(SMALL_BYTES)
        if data != self._exclusion[0]:
            self._exclusion = (data, exclusion_of(config.parse(data, path), path))
        return self._exclusion[1]

    def _hash(self, root: str, found: _Found, now_ns: int) -> Tree:
        written: Files = {}
        contents: dict[str, bytes] = {}
        news: _Seen = {}
        origins: dict[str, str] = {}
        room = MOST_IN_MEMORY
        for relative, status in found.others.items():
            name = relative.rpartition("/")[2]
            prefix = relative.removesuffix(name)
            news.setdefault(prefix, {})[name] = signature(status)
            if self._seen.get(prefix, {}).get(name) == news[prefix][name]:
                continue
            file, data, origins[relative] = _hash_file(root, relative, status, bool(self._private))
            written[relative] = file
            if data is not None and len(data) <= room:
                contents[file.digest] = data
                room -= len(data)
            if not is_settled(status, now_ns):
                news[prefix][name] = _UNSETTLED
        seen = found.same | {prefix: found.same[prefix] | each for prefix, each in news.items()}
        removed = [
            prefix + name
            for prefix, before in self._seen.items()
            if before is not (now := seen.get(prefix, {}))
            for name in itertools.filterfalse(now.__contains__, before)
        ]
        files = self._files.updated(written, removed)
        self._files, self._seen = files, seen
        self._outside -= {*removed, *written}
        self._outside |= {
            path for path, origin in origins.items() if origin and not origin.startswith(f"{root}/")
        }
        return Tree(
            root, files.hash(), files, contents, sorted(found.settings_files), self._outside
        )


def check_manifest(tree: Tree) -> None:
    stated = manifest.read(tree.root)
    if stated is not None:
        manifest.check(tree.root, stated, tree.generation, digests(tree.files))


def digests(files: Files) -> dict[str, str]:
    return {unicodedata.normalize("NFC", path): file.digest for path, file in files.items()}


class _Found(Struct):
    same: _Seen = {}  # The files that are as they were.
    others: dict[str, os.stat_result] = {}  # The rest of those that count, by relative path.
    settings_files: list[str] = []  # The `.env` files that are left out.

    def leave_out(self, root: str, paths: Sequence[str]) -> None:
        """Such a file is never `same`, since no earlier scan has kept it."""
        private = set(map(os.path.realpath, paths))

        def counts(relative: str) -> bool:
            return os.path.realpath(f"{root}/{relative}") not in private

        self.others = {at: status for at, status in self.others.items() if counts(at)}
        self.settings_files = list(filter(counts, self.settings_files))


def _find(root: str, exclusion: Exclusion | None, seen: _Seen) -> _Found:
    """Every file that counts. None is opened."""
    found = _Found()
    size = same_count = folder_count = 0
    folders: list[tuple[str, tuple[object, ...]]] = [("", (_identity(os.stat(root)),))]
    while folders:
        prefix, above = folders.pop()
        is_in_dot_folder = has_dot_name(prefix)
        same, entries = _list(root, prefix, exclusion, seen.get(prefix, {}))
        found.same[prefix] = same
        same_count += len(same)
        size += sum(map(_size_in, same.values()))
        for name, status in entries:
            relative = prefix + name
            if stat.S_ISREG(status.st_mode):
                if exclusion and relative != config.FILE and exclusion.excludes(relative):
                    continue
                is_hidden = name[0] == "." or is_in_dot_folder
                if not is_hidden or (exclusion and exclusion.brings_in(relative)):
                    found.others[relative] = status
                    size += status.st_size
                elif is_settings_file(name):
                    found.settings_files.append(relative)
            elif stat.S_ISDIR(status.st_mode):
                identity = _identity(status)
                if exclusion and exclusion.excludes(f"{relative}/"):
                    continue
                if identity in above:
                    raise OSError(errno.ELOOP, "it links to its parent", f"{root}/{relative}")
                folders.append((f"{relative}/", (*above, identity)))
                folder_count += 1
        # Links can multiply folders without adding one file.
        check_limits(root, max(same_count + len(found.others), folder_count), size)
    return found


def _list(
    root: str, prefix: str, dots: Exclusion | None, seen: dict[str, Signature]
) -> tuple[dict[str, Signature], list[tuple[str, os.stat_result]]]:
    """The files of one folder that are as they were `seen`, and its other entries."""
    # The descriptor spares each stat the walk down the path.
    fd = os.open(f"{root}/{prefix}", os.O_RDONLY | os.O_DIRECTORY)
    try:
        names = os.listdir(fd)
        if prefix and is_marked(names):
            return {}, []
        others = [name for name in names if name not in seen]
        if len(names) - len(others) < len(seen):
            seen = {name: seen[name] for name in names if name in seen}
        if changed := _changed(fd, seen):
            seen = seen.copy()
            for name in changed:
                del seen[name]
        return seen, _entries(f"{root}/{prefix}", fd, prefix, others + changed, dots)
    finally:
        os.close(fd)


def _changed(fd: int, seen: dict[str, Signature]) -> list[str]:
    """Nearly all the time of a large deploy is spent here, so the loop does nothing but stat."""
    try:
        now = [signature(os.stat(name, dir_fd=fd)) for name in seen]
    except OSError:
        return list(seen)  # The closer look at each tells what that means.
    if now == (before := list(seen.values())):
        return []
    return list(itertools.compress(seen, map(operator.ne, before, now)))


def _entries(
    folder: str, fd: int, prefix: str, names: Iterable[str], dots: Exclusion | None
) -> list[tuple[str, os.stat_result]]:
    entries = []
    for name in names:
        if is_never_included(name):
            continue
        is_asked_for = name[0] != "." or (dots and dots.enters(f"{prefix}{name}/"))
        try:
            if is_asked_for or (is_settings_file(name) and os.path.isfile(folder + name)):
                entries.append((name, os.stat(name, dir_fd=fd)))
        except FileNotFoundError:
            if os.path.islink(folder + name):  # Otherwise it was an editor's passing file.
                entries.append((name, _BROKEN_LINK))
    return entries


# Stands for a link to nothing, so that it can be excluded, and fails when it is opened if not.
_BROKEN_LINK = os.stat_result((stat.S_IFREG, *[0] * 9))


def _hash_file(
    root: str, relative: str, status: os.stat_result, with_origin: bool
) -> tuple[File, bytes | None, str]:
    """The file, its contents if it is small, and `with_origin` the real path that was read."""
    data = None
    try:
        relative.encode()
    except UnicodeEncodeError:
        raise OSError(errno.EILSEQ, "its name is not UTF-8", f"{root}/{relative!a}") from None
    with open(f"{root}/{relative}", "rb", buffering=0) as file:
        # Linux can say what is open, which no link that is swapped meanwhile can change.
        opened = f"/proc/self/fd/{file.fileno()}" if sys.platform == "linux" else file.name
        origin = os.path.realpath(opened) if with_origin else ""
        if status.st_size > SMALL_BYTES:
            digest, size = hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
        else:
            data = file.readall()
            digest, size = hashlib.sha256(data).hexdigest(), len(data)
    return File(digest, size, bool(status.st_mode & stat.S_IXUSR)), data, origin


def exclusion_of(settings: config.Config, path: str) -> Exclusion | None:
    try:
        return Exclusion(settings.exclude) if settings.exclude else None
    except ValueError as error:
        raise BundleInvalidError(
            f"{path}: `exclude`: {error}.", "Write the pattern as in .gitignore.", {"path": path}
        ) from None


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
