"""The commands that write into a bundle, and need no supervisor: `init` and `build`."""

from __future__ import annotations

import os
import shlex
import time
from datetime import UTC, datetime
from pathlib import Path

import click

from ..protocol.bundle import config, manifest
from ..protocol.bundle import tree as trees
from ..protocol.bundle.reader import Bundle, BundleReader
from ..protocol.bundle.tree import Scanner, Tree
from ..protocol.errors import BundleInvalidError
from . import output
from .options import as_json

_STARTER = {
    "greeter.py": '''\
from genswap import Context, Plugin

plugin = Plugin()


@plugin.tool
def greet(name: str, ctx: Context) -> str:
    """Say hello."""
    return f"{ctx.config.get('greeting', 'Hello')}, {name}"
''',
    config.FILE: """\
# Everything in this file is optional.
# exclude = ["docs/", "*.log"]

# [plugins.greeter]
# config = { greeting = "Hi" }
""",
}


@click.command()
@click.argument("bundle", default="plugins")
@as_json
def init(bundle: str, as_json: bool) -> None:
    """Write a small bundle to start from, in the folder BUNDLE."""
    paths = [Path(bundle, name) for name in _STARTER]
    for path in paths:
        if os.path.lexists(path):
            raise BundleInvalidError(
                f"{path} exists already, so nothing was written.",
                "Name another folder: `genswap init FOLDER`.",
                {"path": str(path)},
            )
    try:
        os.makedirs(bundle, exist_ok=True)
        for path in paths:
            path.write_text(_STARTER[path.name])
    except OSError as error:
        raise _unwritable(error, bundle) from None
    if as_json:
        output.json({"bundle": os.path.abspath(bundle), "files": list(_STARTER)})
        return
    folder = shlex.quote(bundle)
    for line in (
        f"Wrote {' and '.join(map(str, paths))}. Next:",
        "",
        f"  genswap run {folder}",
        "",
        "and in another terminal, from this same folder:",
        "",
        "  genswap call greeter.greet name=Ada",
        f"  genswap deploy {folder}    # after an edit",
    ):
        output.say(line)


@click.command()
@click.argument("bundle")
@as_json
def build(bundle: str, as_json: bool) -> None:
    """Write BUNDLE's manifest, so that a partial copy is refused."""
    tree = Scanner().scan(bundle, time.time_ns())
    if not read_bundle(tree).plugins:
        raise BundleInvalidError(
            f"{tree.root} has no plugin.", "Name the folder that holds them.", {"path": tree.root}
        )
    built_at = datetime.now(UTC).isoformat(timespec="seconds")
    built = manifest.Manifest(tree.generation, built_at, trees.digests(tree.files))
    try:
        manifest.write(bundle, built)
    except OSError as error:
        raise _unwritable(error, bundle) from None
    if as_json:
        output.json(built)
    else:
        output.say(f"Built generation {tree.generation}: {os.path.join(bundle, manifest.FILE)}")


def read_bundle(tree: Tree) -> Bundle:
    return BundleReader().read(tree, lambda path: Path(tree.root, path).read_bytes())


def _unwritable(error: OSError, bundle: str) -> BundleInvalidError:
    return BundleInvalidError(
        f"{bundle} cannot be written to: {error.strerror}.",
        "Check the path and its permissions.",
        {"path": bundle},
    )
