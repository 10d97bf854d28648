"""What a supervisor serves first: its BUNDLE, or what was live before, or the last good one."""

from __future__ import annotations

from functools import partial

from ...protocol.errors import GenswapError, StorageFailedError
from ..deploys.deployer import Deployer
from ..model.events import CandidateNotResumed, ServingLastGood, WaitingForDeploy
from ..model.history import History
from ..model.orders import Order
from ..model.overlay import OverlayError
from ..model.ports import Ports, Store
from ..tables import deploy_tables
from ..tables.retry import write_if_possible
from ..tasks.promises import first


async def start_up(
    bundle: str | None,
    builtins: str | None,
    exactly: bool,
    ports: Ports,
    deployer: Deployer,
    history: History,
) -> GenswapError | None:
    """Returns why the last good generation is served instead. Raises if none starts.

    With `exactly`, the bundle is served even if another was deployed after it.
    """
    if ports.overlay_files.paths:
        await ports.overlay_files.read()  # If this fails, no generation could be served.
    if builtins is not None:
        await deployer.perform(Order(builtins, kind="builtins"))
    failure: GenswapError | None = None
    last_live = history.current.generation if history.current else None
    if bundle is not None:
        same_path = await ports.journal.read(deploy_tables.run_path) == bundle
        # A bundle that is as it was at the last run must not undo the deploys made since then.
        known = history.last_from(bundle) if same_path else None
        if exactly and known != last_live:
            known = None
        is_new = known is None or known != await _identify(ports.store, bundle)
        if is_new and last_live and not exactly:
            is_new = not await _holds_candidate(bundle, ports, history)
        if is_new:
            try:
                await deployer.perform(Order(bundle, at_start=True, replaces=last_live))
            except GenswapError as error:
                failure = error
        # This comes afterwards, so that a start which is killed half way does not count as a run.
        if not same_path:
            write_if_possible(ports.journal, partial(deploy_tables.set_run_path, path=bundle))
        if is_new and failure is None:
            return None
    for generation in [last_live, *history.earlier()] if last_live else ():
        entry = history.latest(generation)
        try:
            await deployer.perform(Order(entry.source, generation, kind="resume"))
        except (StorageFailedError, OverlayError):
            raise  # The generation is not at fault, so an older one must not answer in its place.
        except GenswapError as error:
            failure = failure or error
            continue
        history.current = entry
        if failure is not None:
            ports.events.publish(ServingLastGood(generation, failure.message))
        return failure
    if failure is not None:
        raise failure
    if builtins is not None:
        await deployer.perform(Order(files={}, kind="resume"))
    else:
        ports.events.publish(WaitingForDeploy())
    return None


async def _holds_candidate(bundle: str, ports: Ports, history: History) -> bool:
    """A restart must not give all the traffic to a candidate that nobody has promoted."""
    candidates = await ports.journal.read(deploy_tables.candidates)
    id = await _identify(ports.store, bundle) if candidates else None
    if id is None or id not in candidates or history.went_live_after(id, candidates[id]):
        return False
    ports.events.publish(CandidateNotResumed(id, f"`genswap deploy {bundle}` makes it live."))
    return True


async def _identify(store: Store, path: str) -> str | None:
    """None if the folder cannot be read. The deploy that follows then says why."""
    identified = store.identify(path)
    await first(identified)
    return identified.value
