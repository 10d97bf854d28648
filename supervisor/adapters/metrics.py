"""Prometheus metrics. Calls are counted in plain lists, which cost a call far less than the
library's locked counters, and become metric families only at a scrape."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric

from ..core.core import Core
from ..model.events import (
    CallEnded,
    CallRetrying,
    CandidateDiscarded,
    CandidatePromoted,
    DeployFailed,
    DrainBudgetExceeded,
    GenerationLive,
    WorkerCrashed,
    WorkerRestarted,
)
from ..model.states import SeatState

_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 300)
_AboutPlugin = WorkerRestarted | WorkerCrashed | DrainBudgetExceeded | CallRetrying
# Each of these events feeds a counter by plugin, which has this name and this help.
_COUNTED: dict[type[_AboutPlugin], tuple[str, str]] = {
    WorkerRestarted: ("genswap_worker_restarts", "Workers started in place of another."),
    WorkerCrashed: ("genswap_worker_crashes", "Workers that died by themselves."),
    DrainBudgetExceeded: ("genswap_drain_overruns", "Plugins cut short by the drain budget."),
    CallRetrying: ("genswap_retries", "Attempts that were lost and tried again."),
}


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.total += seconds

    def buckets(self) -> list[tuple[str, int]]:
        bounds = [*(str(float(bound)) for bound in _BOUNDS), "+Inf"]
        return list(zip(bounds, itertools.accumulate(self.counts), strict=True))


class Metrics:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._now = core.timers.now
        self._calls: Counter[tuple[str, str, str]] = Counter()
        self._latency: defaultdict[str, _Histogram] = defaultdict(_Histogram)
        self._items: Counter[str] = Counter()
        self._candidates = Counter(promoted=0, discarded=0)
        self._swap_latency = _Histogram()
        self._swaps = Counter(live=0, failed=0)
        self._events: dict[type, Counter[str]] = {kind: Counter() for kind in _COUNTED}
        core.events.subscribe(CallEnded, self._call_ended)
        core.events.subscribe(GenerationLive, self._went_live)
        core.events.subscribe(DeployFailed, lambda _: self._swaps.update(failed=1))
        core.events.subscribe(CandidatePromoted, lambda _: self._candidates.update(promoted=1))
        core.events.subscribe(CandidateDiscarded, lambda _: self._candidates.update(discarded=1))
        for kind in _COUNTED:
            core.events.subscribe(kind, self._count)

    def collect(self) -> Iterator[Metric]:
        """This must run on the loop's thread."""
        routing = self._core.routing
        seats = routing.live.seats.values() if routing.live else ()
        calls = CounterMetricFamily(
            "genswap_calls", "Calls that ended.", labels=["tool", "outcome", "reason"]
        )
        for labels, count in self._calls.items():
            calls.add_metric([str(each) for each in labels], count)
        yield calls
        latency = HistogramMetricFamily(
            "genswap_call_seconds", "From arrival to end.", labels=["tool"]
        )
        for tool, each in self._latency.items():
            latency.add_metric([tool], each.buckets(), each.total)
        yield latency
        yield _counter("genswap_swaps", "Deploys and rollbacks.", "result", self._swaps)
        took = self._swap_latency
        yield HistogramMetricFamily(
            "genswap_swap_seconds",
            "From the front of the deploy queue to the switch.",
            took.buckets(),
            took.total,
        )
        yield CounterMetricFamily(
            "genswap_stale_refusals", "Requests for another generation.", routing.refusals
        )
        for event, (name, text) in _COUNTED.items():
            counts = dict.fromkeys((seat.name for seat in seats), 0) | self._events[event]
            yield _counter(name, text, "plugin", counts)
        up = {seat.name: seat.state is SeatState.READY for seat in seats}
        yield _gauge("genswap_plugin_up", "1 if it has a worker.", "plugin", up)
        yield GaugeMetricFamily(
            "genswap_open_calls", "Unfinished calls and jobs.", len(self._core.calls.open)
        )
        live = {routing.live.id: 1} if routing.live else {}
        yield _gauge("genswap_generation_info", "The live generation.", "generation", live)
        yield from self._traffic()

    def _traffic(self) -> Iterator[Metric]:
        """Replicas, streams, held turns, the candidate, and what is kept warm."""
        core, routing = self._core, self._core.routing
        seats = routing.live.seats.values() if routing.live else ()
        serving = {seat.name: len(seat.serving) for seat in seats}
        yield _gauge("genswap_plugin_replicas", "Its workers that serve.", "plugin", serving)
        yield _counter(
            "genswap_stream_items", "Items of the calls that ended.", "tool", self._items
        )
        yield GaugeMetricFamily(
            "genswap_open_streams", "Streams that clients have open.", core.calls.streams.open
        )
        yield GaugeMetricFamily("genswap_holds", "Turns that are held.", len(routing.holds))
        warm = core.deployer.retirement.warm()
        yield GaugeMetricFamily("genswap_warm_generations", "Kept for a rollback.", len(warm))
        yield _counter("genswap_candidates", "Candidates that ended.", "result", self._candidates)
        status = routing.candidate.status() if routing.candidate else None
        for field in ("share", "calls", "failures"):
            value = {status.generation: getattr(status, field)} if status else {}
            yield _gauge(f"genswap_candidate_{field}", "As in the status.", "generation", value)

    def _call_ended(self, ended: CallEnded) -> None:
        call, outcome = ended.call, ended.outcome
        if call.target is None and call.plan is None and not call.is_own:
            # A name that no tool has comes from a client, and must not make a series.
            tool = call.name if call.handler is not None else "unknown"
            self._calls[tool, outcome.state, outcome.reason] += 1
            self._latency[tool].observe(self._now() - call.began)
            if call.items is not None and call.items.count:
                self._items[tool] += call.items.count

    def _went_live(self, live: GenerationLive) -> None:
        self._swaps["live"] += 1
        self._swap_latency.observe(live.swap_ms / 1000)

    def _count(self, event: _AboutPlugin) -> None:
        self._events[type(event)][event.plugin] += 1


def _by_label(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    text: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    family = kind(name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


_counter, _gauge = partial(_by_label, CounterMetricFamily), partial(_by_label, GaugeMetricFamily)
