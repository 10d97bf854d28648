"""What is worked out from differences is what would be worked out from scratch."""

import hashlib
import itertools
import os
import shutil
import tempfile
import time
import unicodedata
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from genswap.protocol.bundle.listing import File, Listing, Selection, changes
from genswap.protocol.bundle.reader import BundleReader
from genswap.protocol.bundle.tree import Scanner

PATHS = [f"d/{number}" for number in range(40)] + ["é", "e\u0301", "d", "d-", "z"]
FILES = st.builds(File, st.sampled_from("abc"), st.just(1), st.booleans())
EDITS = st.dictionaries(st.sampled_from(PATHS), st.none() | FILES, max_size=6)


def released_hash(files):
    lines = [f"{path}\0{'-x'[it.executable]}{it.digest}\n" for path, it in files.items()]
    lines = sorted(unicodedata.normalize("NFC", line) for line in lines)
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:16]


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), EDITS), max_size=12))
def test_lists_that_are_made_from_each_other_hash_compare_and_filter_as_plain_ones(steps):
    lists = [Listing(dict.fromkeys(PATHS[:40], File("a", 1, False)))]
    selection = Selection(lambda path: path.endswith("1"))
    for back, edits in steps:
        old = lists[-1 - back % len(lists)]
        written = {path: file for path, file in edits.items() if file}
        lists.append(new := old.updated(written, edits.keys() - written.keys()))
        assert new == {path: file for path, file in (old | edits).items() if file}
        assert selection.of(new) == {path: new[path] for path in new if path.endswith("1")}
    for each in lists:
        assert each.hash() == released_hash(each)
    for old, new in itertools.permutations(lists, 2):
        written, removed = changes(old, new)
        assert written == dict(new.items() - old.items())
        assert sorted(removed) == sorted(old.keys() - new.keys())


NAMES = ["a.py", "b/__init__.py", "b/data", "json/x.py", "c", "c/d", "c/pyvenv.cfg", "c/.env"]
TEXTS = ["plugin = 1", "plugin = 2", "helper = 1", None]
CONFIGS = ["", 'exclude = ["c/"]', 'exclude = ["!.env", "data"]']
STEPS = st.tuples(st.sampled_from(NAMES), st.sampled_from(TEXTS)) | st.tuples(
    st.just("genswap.toml"), st.sampled_from(CONFIGS)
)


def put(root, name, text):
    path = root / name
    if path.parent.is_file():
        path.parent.unlink()
    path.parent.mkdir(exist_ok=True)
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    if text is not None:
        path.write_text(text)
        os.utime(path, ns=(0, time.time_ns()))  # An inode may be used again within one tick.


def read(root, scanner, reader, now_ns):
    tree = scanner.scan(str(root), now_ns)
    bundle = reader.read(tree, lambda path: (root / path).read_bytes())
    revisions = {name: spec.revision for name, spec in bundle.plugins.items()}
    return tree.generation, tree.files, tree.left_out, revisions, sorted(bundle.helpers)


@settings(deadline=None)
@given(st.lists(st.tuples(STEPS, st.booleans()), max_size=15))
def test_a_scanner_and_a_reader_with_a_past_agree_with_new_ones(steps):
    scanner, reader = Scanner(), BundleReader()
    with tempfile.TemporaryDirectory() as folder:
        for (name, text), has_settled in steps:
            put(root := Path(folder), name, text)
            now_ns = time.time_ns() + has_settled * 10**10
            assert read(root, scanner, reader, now_ns) == read(root, Scanner(), BundleReader(), 0)


def test_revisions_stay_as_they_were_released(tmp_path):
    for name in ("a.py", "b/__init__.py", "b/data", "c/d"):
        put(tmp_path, name, "plugin = 1")
    put(tmp_path, "genswap.toml", '[plugins.a]\nthreads = 2\n[plugins.run]\ncommand = ["x"]')
    assert read(tmp_path, Scanner(), BundleReader(), 0)[3] == {
        "a": "a498d2520ea8cf14",
        "b": "00e98910e3937280",
        "run": "b77528f32fcb1621",
    }
