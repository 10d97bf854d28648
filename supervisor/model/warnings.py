"""The warnings of a receipt: what a user would otherwise find out late."""

from __future__ import annotations

from collections.abc import Sequence

_MOST_NAMED = 5


def left_out(files: Sequence[str]) -> list[str]:
    if not files:
        return []
    name = files[0].rpartition("/")[2]
    return [
        f"The generation lacks {_listed(files)}, since dot files are left out. In genswap.toml, "
        f'exclude = ["!{name}"] brings it in, and exclude = ["{name}"] ends this warning.'
    ]


def written(files: Sequence[str]) -> list[str]:
    if not files:
        return []
    return [
        f"A plugin wrote {_listed(files)} beside its source, and new workers do not get what it "
        "wrote there. Keep such files in `ctx.data_dir`."
    ]


def _listed(files: Sequence[str]) -> str:
    more = f" and {len(files) - _MOST_NAMED:,} more" if len(files) > _MOST_NAMED else ""
    return ", ".join(files[:_MOST_NAMED]) + more
