"""What a supervisor serves first: its BUNDLE, or what was live before, or the last good one."""

from __future__ import annotations

from functools import partial

from ...protocol.errors import GenswapError
from ..deploys.deployer import Swaps
from ..model.history import History
from ..model.orders import Order
from ..model.ports import Journal, Log, Store
from ..tables import deploy_tables
from ..tasks.promises import first


async def start_up(
    bundle: str | None,
    builtins: str | None,
    exactly: bool,
    swaps: Swaps,
    history: History,
    store: Store,
    journal: Journal,
    log: Log,
) -> GenswapError | None:
    """Returns why the last good generation is served instead. Raises if none starts.

    With `exactly`, the bundle is served even if another was deployed after it.
    """
    if builtins is not None:
        await swaps.perform(Order(builtins, kind="builtins"))
    failure: GenswapError | None = None
    last_live = history.current.generation if history.current else None
    if bundle is not None:
        same_path = await journal.read(deploy_tables.run_path) == bundle
        try:
            known = history.last_from(bundle) if same_path else None
            if exactly and known != last_live:
                known = None
            if known is None or known != await _identify(store, bundle):
                await swaps.perform(Order(bundle, replaces=last_live))
                return None
        except GenswapError as error:
            failure = error
        finally:
            # Afterwards, so that a start which is killed half way does not count as a run.
            if not same_path:
                journal.write(partial(deploy_tables.set_run_path, path=bundle))
    for generation in [last_live, *history.earlier()] if last_live else ():
        entry = history.latest(generation)
        try:
            await swaps.perform(Order(entry.source, generation, kind="resume"))
        except GenswapError as error:
            failure = failure or error
            continue
        history.current = entry
        if failure is not None:
            log("warning", "serving_last_good", generation=generation, error=failure.message)
        return failure
    if failure is not None:
        raise failure
    if builtins is not None:
        await swaps.perform(Order(files={}, kind="resume"))
    else:
        log("info", "waiting_for_deploy")
    return None


async def _identify(store: Store, path: str) -> str | None:
    identified = store.identify(path)
    await first(identified)
    return identified.value
