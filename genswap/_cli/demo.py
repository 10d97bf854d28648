"""`genswap demo`: a real supervisor under real load, in a temporary folder."""

from __future__ import annotations

import itertools
import statistics
import tempfile
import threading
import time
from pathlib import Path

import click

from .._client.blocking import Client
from .._client.child import Supervisor
from ..protocol.errors import DeployFailedError, GenswapError, PluginBundleStaleError, PluginError
from . import output

_PLUGIN = """\
from genswap import Plugin

plugin = Plugin()


@plugin.tool
def greet(name: str) -> str:
    {greet}


@plugin.{kind}
def {kind}():
    {body}
"""
_BUG = "the candidate has a bug"  # No other generation raises this.
_SHARE = 0.1
_SWAPS = 20
_PACE = 0.1  # Between steps, so that the load has something to show.


class _Load:
    """One caller that never pauses and never retries."""

    def __init__(self, client: Client) -> None:
        self.replies: list[float] = []
        self.failures: list[GenswapError] = []
        self.met_the_bug = 0  # The calls that the bad candidate failed are counted apart.
        self.latest = ""
        self._client = client
        self._over = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> _Load:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._over = True
        self._thread.join()

    def _run(self) -> None:
        while not self._over:
            try:
                self.latest = self._client.call("greeter.greet", {"name": "Ada"})
                self.replies.append(time.perf_counter())
            except GenswapError as error:
                if isinstance(error, PluginError) and _BUG in error.message:
                    self.met_the_bug += 1
                else:
                    self.failures.append(error)

    def counts(self) -> str:
        calls = len(self.replies) + self.met_the_bug + len(self.failures)
        failed = f"{len(self.failures)} failed"
        if self.met_the_bug:
            failed = f"{self.met_the_bug} failed in the bad candidate, and {failed} otherwise"
        return f"{calls:,} calls, {failed}"

    def report(self) -> None:
        time.sleep(_PACE)
        output.say(f"   The caller gets {self.latest!r}. So far: {self.counts()}.")
        output.say()


@click.command()
def demo() -> int:
    """Watch deploys succeed and fail under load. It leaves nothing behind."""
    with tempfile.TemporaryDirectory(prefix="genswap-demo-") as folder:
        bundle = Path(folder, "plugins")
        bundle.mkdir()
        _write(bundle, "Hello")
        with (
            open(Path(folder, "log"), "wb") as log,
            Supervisor(bundle, state=Path(folder, "state"), log=log) as supervisor,
            supervisor.client() as client,
            supervisor.client() as caller,
            _Load(caller) as load,
        ):
            first = client.status().generation
            output.say(f"A supervisor serves generation {first}, and one caller calls it nonstop.")
            load.report()
            _good_deploys(client, bundle, load)
            _throwing_cleanup(client, bundle, load)
            _broken_deploy(client, bundle, load)
            with supervisor.client(generation=first) as pinned:
                _stale_client(pinned, load)
            _bad_candidate(client, bundle, load)
            _heading("6. A rollback")
            receipt = client.rollback()
            output.say(f"   Generation {receipt.generation} is back, in {receipt.swap_ms:.1f} ms.")
            load.report()
    gap = max(later - earlier for earlier, later in itertools.pairwise(load.replies))
    output.say(f"The longest gap between two replies was {gap * 1000:.1f} ms.")
    output.say(f"In all: {load.counts()}.", color="red" if load.failures else "green")
    return 1 if load.failures else 0


def _good_deploys(client: Client, bundle: Path, load: _Load) -> None:
    _heading(f"1. {_SWAPS} good deploys")
    times = []
    for number in range(1, _SWAPS + 1):
        _write(bundle, f"Hello no. {number}")
        time.sleep(_PACE)
        began = time.perf_counter()
        client.deploy(bundle)
        client.call("greeter.greet", {"name": "Ada"})
        times.append((time.perf_counter() - began) * 1000)
    output.say(
        "   From the request to the first reply by new code: "
        f"{statistics.median(times):.1f} ms at the median, {max(times):.1f} ms at most."
    )
    load.report()


def _throwing_cleanup(client: Client, bundle: Path, load: _Load) -> None:
    _heading("2. The old generation's cleanup throws")
    _write(bundle, "Howdy", "cleanup", 'raise RuntimeError("half way through")')
    client.deploy(bundle)
    time.sleep(_PACE)
    events = client.events()
    _write(bundle, "Bonjour")
    receipt = client.deploy(bundle)
    failure = next(event for event in events if event.event == "cleanup_failed")
    events.close()
    output.say(f"   Generation {receipt.generation} went live in {receipt.swap_ms:.1f} ms.")
    output.say(f"   The log has cleanup_failed for {failure.plugin}: {failure['error']}.")
    load.report()


def _broken_deploy(client: Client, bundle: Path, load: _Load) -> None:
    _heading("3. A broken deploy")
    _write(bundle, "Never seen", "setup", 'raise ConnectionError("no database")')
    try:
        client.deploy(bundle)
    except DeployFailedError as error:
        output.say(f"   {error.code}: {error.message}")
        output.say(f"   Generation {error.details['serving']} serves on.")
    load.report()


def _stale_client(pinned: Client, load: _Load) -> None:
    _heading("4. A client that is pinned to the first generation")
    pinned.status()
    began = time.perf_counter()
    try:
        pinned.call("greeter.greet", {"name": "Ada"})
    except PluginBundleStaleError as error:
        output.say(f"   Refused in {(time.perf_counter() - began) * 1000:.1f} ms.")
        output.say(f"   {error.code}: {error.message}")
        output.say(f"   {error.remedy}")
    load.report()


def _bad_candidate(client: Client, bundle: Path, load: _Load) -> None:
    _heading(f"5. A bad canary gets {output.share(_SHARE)} of the calls, on probation")
    _write_plugin(bundle, f"raise ValueError({_BUG!r})")
    try:
        client.deploy(bundle, canary=_SHARE, probation=30)
    except DeployFailedError as error:
        output.say(f"   {error.code}: {error.message}")
        output.say(f"   It was discarded, and generation {error.details['serving']} serves on.")
    load.report()


def _write(bundle: Path, greeting: str, kind: str = "setup", body: str = "pass") -> None:
    _write_plugin(bundle, f'return f"{greeting}, {{name}}"', kind, body)


def _write_plugin(bundle: Path, greet: str, kind: str = "setup", body: str = "pass") -> None:
    (bundle / "greeter.py").write_text(_PLUGIN.format(greet=greet, kind=kind, body=body))


def _heading(text: str) -> None:
    click.secho(text, bold=True)
