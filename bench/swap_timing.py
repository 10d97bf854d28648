"""From the deploy request to the first reply by new code, under a caller that never retries."""

import contextlib
import itertools
import multiprocessing
import time
from dataclasses import dataclass, field
from statistics import median

import genswap

from .serving import wait_until

PAUSE = 0.4  # Any sooner, and gunicorn's master is still busy with the last swap.
versions = itertools.count(1)


@dataclass
class Result:
    swaps: list = field(default_factory=list)
    calls: int = 0
    failed: int = 0
    gap: float = 0

    @property
    def ms(self):
        return median(self.swaps) * 1000


def caller(swapper, pipe, over):
    """Runs in a process of its own. Sends the time of each version's first reply."""
    call, result = swapper.connect(), Result()
    newest, last = call(), time.monotonic()
    pipe.send(None)
    give_up = last + 900
    while not over.value and last < give_up:
        result.calls += 1
        try:
            version = call()
        except (OSError, ValueError, genswap.GenswapError):
            result.failed += 1
            time.sleep(0.001)  # Or failing fast would starve the server that is starting.
            if time.monotonic() > last + 60:
                break
            continue
        now = time.monotonic()
        result.gap, last = max(result.gap, now - last), now
        if version > newest or (version < newest and getattr(swapper, "goes_back", False)):
            newest = version
            pipe.send(now)
    pipe.send(result)


def measure(swapper, process, count, result, pause=PAUSE):
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    over = context.RawValue("b")
    twin = type(swapper).__new__(type(swapper))
    vars(twin).update({key: value for key, value in vars(swapper).items() if key[0] != "_"})
    load = context.Process(target=caller, args=(twin, theirs, over), daemon=True)
    load.start()
    ours.recv()
    for _ in range(count):
        swapper.write(next(versions))
        time.sleep(pause)
        while ours.poll():  # To prepare a rollback, `write` has to deploy.
            ours.recv()
        began = time.monotonic()
        swapper.request(process)
        assert ours.poll(60), f"{swapper} never answered with the new code"
        result.swaps.append(ours.recv() - began)
    time.sleep(pause)
    over.value = 1
    seen = ours.recv()
    load.join()
    result.calls += seen.calls
    result.failed += seen.failed
    result.gap = max(result.gap, seen.gap)


def compare(systems, rounds, count):
    results = {name: Result() for name in systems}
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, swapper in systems.items():
            swapper.write(0)
            processes[name] = stack.enter_context(swapper.start())
            wait_until(swapper.connect())
        for _ in range(rounds):
            for name, swapper in systems.items():
                measure(swapper, processes[name], count, results[name])
    return results
