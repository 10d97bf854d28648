"""A program that was written against a release works in every later one."""

import json

import pytest
from rig import REPO
from surface import PARTS, lost

RELEASED = sorted((REPO / "tests/fixtures").glob("release-*/*.json"))


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_all_that_was_released_is_still_there(rig, path):
    assert lost(json.loads(path.read_text()), PARTS[path.stem](rig)) == []


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_each_part_of_a_release_is_held(version):
    assert {path.stem for path in RELEASED if version in path.parent.name} == set(PARTS)


def test_an_addition_is_allowed_and_a_removal_or_a_change_is_not():
    released = {"call": {"required": ["name"], "timeout": None}}
    assert lost(released, {"call": {**released["call"], "meta": None}, "stream": {}}) == []
    assert len(lost(released, {"call": {"required": ["name", "meta"]}})) == 2
