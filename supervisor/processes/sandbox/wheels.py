"""Keeps the build of a confined plugin's environment from running anything that the bundle chose.

uv itself is not confined. So it installs only wheels, and gets only those of the bundle's settings
that say which packages to take, and from where.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ....protocol.bundle.reader import PluginSpec

_SETTINGS = frozenset(
    """
    default-index exclude-newer extra-index-url find-links index index-strategy index-url no-index
    offline prerelease resolution sources
    """.split()  # noqa: SIM905
)
_SOURCE_KEYS = frozenset({"extra", "index", "marker", "path", "url"})
_CREDENTIAL = re.compile(r"UV_INDEX_\w+_(USERNAME|PASSWORD)")
_WHEEL = re.compile(r"(?!.*git\+)\S.*\.whl(#\w+=\w+)?")


# Older versions have built an editable source under `--no-build`, and let a wheel write anywhere.
_OLDEST_UV = (0, 12)


def is_safe_uv(version: str) -> bool:
    """`version` is what `uv --version` prints."""
    found = re.match(r"uv (\d+)\.(\d+)", version)
    return found is not None and tuple(map(int, found.groups())) >= _OLDEST_UV


def variables_of(spec: PluginSpec) -> dict[str, str]:
    """Any other, such as `LD_PRELOAD` or `PATH`, could have uv run the bundle's code."""
    return {name: value for name, value in spec.config.env.items() if name.startswith("UV_")}


def obstacles(spec: PluginSpec) -> Iterator[str]:
    """What the plugin asks for that a sandbox does not allow."""
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    for name in variables_of(spec):
        setting = name.removeprefix("UV_").lower().replace("_", "-")
        if setting not in _SETTINGS and not _CREDENTIAL.fullmatch(name):
            yield f"the variable {name}"
    yield from (f"`{key}` in [tool.uv]" for key in spec.uv if key not in _SETTINGS)
    sources = spec.uv.get("sources", {})
    for name, source in sources.items() if isinstance(sources, dict) else [("", sources)]:
        if not all(map(_is_wheel_source, source if isinstance(source, list) else [source])):
            yield f"the source of {name!r}"
    yield from (repr(each) for each in spec.requires if not _is_wheel_requirement(each))
    try:
        SpecifierSet(spec.requires_python or "")
    except InvalidSpecifier:  # uv would take it for the path of an interpreter, and run that.
        yield f"requires-python = {spec.requires_python!r}"


def _is_wheel_source(source: Any) -> bool:
    if not (isinstance(source, dict) and source.keys() <= _SOURCE_KEYS):
        return False
    return all(_WHEEL.fullmatch(str(source[key])) for key in source.keys() & {"path", "url"})


def _is_wheel_requirement(text: str) -> bool:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        place = Requirement(text).url
    except InvalidRequirement:
        place = text
    return place is None or bool(_WHEEL.fullmatch(place))
