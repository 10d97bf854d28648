"""Which changes during a build are taken for saves."""

import itertools

import pytest

from genswap._mcp.saves.files import File
from genswap._mcp.saves.outputs import MOST_BUILDS, Outputs


class Disk:
    def __init__(self, output):
        """`output` gives what the build with that number writes."""
        self._output, self._outputs = output, Outputs(["."])
        self._clock, self._builds = itertools.count(), itertools.count()
        self._files = {}
        self.write({"src/a.ts": "a", "src/b.ts": "b", "package.json": ""})

    def write(self, contents):
        self._files |= {path: File(text, (next(self._clock),)) for path, text in contents.items()}

    def build(self, saves=None, has_succeeded=True, writes=True):
        before = dict(self._files)
        self.write((self._output(next(self._builds)) if writes else {}) | (saves or {}))
        return self._outputs.saves_between(before, dict(self._files), has_succeeded)

    def settle(self):
        """How many builds it takes until one has seen no save."""
        return next(count for count in range(1, MOST_BUILDS + 1) if not self.build())


@pytest.fixture(
    params=[
        lambda number: {},
        lambda number: {"dist/a.js": "a"},
        lambda number: {"src/a.js": "a"},
        lambda number: {"dist/a.js": "a", "dist/stamp": str(number)},
        lambda number: {f"dist/chunk-{number}.js": "a"},
        lambda number: {"src/version.ts": str(number)},
    ],
    ids=["unwatched", "steady", "in place", "stamped", "new names", "stamped in place"],
)
def disk(request):
    disk = Disk(request.param)
    disk.settle()
    return disk


def test_once_the_output_is_known_a_save_takes_one_build(disk):
    disk.write({"src/a.ts": "edited"})
    assert disk.settle() == 1


def test_a_build_by_hand_or_a_failed_one_does_not_make_its_output_a_source(disk):
    disk.write(disk._output(1000))
    assert disk.settle() == 1
    disk.build(has_succeeded=False, writes=False)
    assert disk.settle() <= 2


@pytest.mark.parametrize("path", ["src/a.ts", "src/new.ts", "src/new/only.ts"])
def test_a_file_that_is_saved_during_each_build_stays_a_source(disk, path):
    for number in range(12):
        assert disk.build({path: str(number)}) == {path}


def test_an_edit_and_its_undo_during_a_build_are_a_save(disk):
    assert disk.build({"src/a.ts": "a"}) == {"src/a.ts"}


def test_saves_during_the_first_builds_are_saves():
    disk = Disk(lambda number: {})
    for number in range(MOST_BUILDS - 1):
        assert disk.build({"src/a.ts": str(number)}) == {"src/a.ts"}
