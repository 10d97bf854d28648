"""The warnings of a receipt: what a user would otherwise find out late."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ...protocol.bundle.imports import module_of, top_of
from ...protocol.bundle.reader import PluginSpec
from ...protocol.messages import SlowImport
from .seat import Seat, Worker

_MOST_NAMED = 5


def left_out(files: Sequence[str]) -> list[str]:
    if not files:
        return []
    name = files[0].rpartition("/")[2]
    return [
        f"The generation lacks {_listed(files)}, since dot files are left out. In genswap.toml, "
        f'exclude = ["!{name}"] brings it in, and exclude = ["{name}"] ends this warning. '
        "For secrets, use `genswap run --env-file`, which stores nothing."
    ]


def written(files: Sequence[str]) -> list[str]:
    if not files:
        return []
    return [
        f"A plugin wrote {_listed(files)} beside its source, and new workers do not get what it "
        "wrote there. Keep such files in `ctx.data_dir`."
    ]


def unenforced(seats: Iterable[Seat]) -> list[str]:
    return [
        f"{seat.name} has a sandbox with `best_effort`, and this machine does not restrict "
        f"{'; '.join(confinement.missing)}."
        for seat in seats
        if (confinement := seat.launch.confinement) and confinement.missing
    ]


def no_longer_confined(seats: Iterable[Seat], before: Mapping[str, Seat]) -> list[str]:
    return [
        f"{seat.name} has a sandbox in the generation that this replaces, and none in this one."
        for seat in seats
        if seat.name in before
        and before[seat.name].launch.confinement
        and not seat.launch.confinement
    ]


def source_is_writable(seats: Iterable[Seat], source: str) -> list[str]:
    return [
        f"The sandbox of {seat.name} lets it write in {grant.path}, which holds the bundle's "
        "source. So it can change what the next deploy runs, and the tables in genswap.toml. "
        f"Name a smaller folder under `write`, in {seat.spec.sandbox_place}."
        for seat in seats
        if (confinement := seat.launch.confinement)
        for grant in confinement.grants
        if grant.access == "write" and f"{source}/".startswith(f"{grant.path}/")
    ]


def slow_starts(workers: Sequence[Worker]) -> list[str]:
    slow = {it.seat.name: (it.seat.spec, it.slow_import) for it in workers if it.slow_import}
    return [
        f"{spec.name} took {it.seconds * 1000:,.0f} ms to import, of which "
        f"{it.module_seconds * 1000:,.0f} ms went to {_named(spec, it)}. {_why_not_ready(spec, it)}"
        for spec, it in slow.values()
    ]


def _named(spec: PluginSpec, slow: SlowImport) -> str:
    if slow.is_own and slow.module == spec.name:
        return spec.entry
    place = spec.imports.places.get(top_of(slow.module))
    return f"{slow.module} ({place})" if place else slow.module


def _why_not_ready(spec: PluginSpec, slow: SlowImport) -> str:
    imports, top = spec.imports, top_of(slow.module)
    setting = f'`preload = ["{top if slow.is_own else slow.module}"]` in [plugins.{spec.name}]'
    planned = set(map(module_of, imports.every()))
    if slow.is_own and top == spec.name:
        return "A plugin's own code is never loaded ahead. Move slow work into a preloaded helper."
    if spec.config.preload is False:
        return "It was not ready, since `preload = false` has nothing loaded ahead."
    if slow.is_own:
        return f"It was not ready, since it is the bundle's own code. {setting} loads it ahead."
    if slow.module not in planned and imports.barrier:
        return (
            f"It was not ready, since loading ahead ends at {imports.barrier}. Import "
            f"it at the top level before that line. {setting} would load it before any statement."
        )
    if top not in map(top_of, planned):
        return (
            "It was not ready, since no `import` statement at the top level names it. Add one, or "
            f"set {setting}."
        )
    cause = slow.cause or "its libraries are new, or the deploy came too soon after another"
    return f"It was not ready, since {cause}."


def _listed(files: Sequence[str]) -> str:
    more = f" and {len(files) - _MOST_NAMED:,} more" if len(files) > _MOST_NAMED else ""
    return ", ".join(files[:_MOST_NAMED]) + more
