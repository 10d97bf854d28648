"""A seeded storm of clients, deploys and `mishaps.py`, checked by `ledger.py`.

python tests/support/chaos.py [--seed N] [--swaps N] [--kills N] [--rounds N] [--plant BUG]

Each round has one of every mishap that is not a kill. The seed fixes what each actor tries.
The kernel still chooses how they interleave. So the run goes on until each kind of thing in
`chaos_tally.py` has happened, and fails if one never does.
"""

import argparse
import contextlib
import itertools
import math
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter

import chaos_bundle
import chaos_features
import chaos_leftovers
import ledger
import mishaps
import psutil
from chaos_bugs import PLANTED
from chaos_callers import ACTORS
from chaos_deploys import Deployer
from chaos_tally import OF_KILLS, tally, tally_of_features
from forked_start import FORKS
from rig import PATIENCE, Rig, alive, can_unshare, limited, until

from genswap import Client, GenswapError, StorageFailedError, SupervisorUnavailableError

OVERTIME = 120  # How long a run may go on for the sake of what has not happened yet.


class Storm:
    def __init__(
        self,
        folder,
        seed,
        swaps,
        kills,
        rounds=0,
        plant=None,
        others=mishaps.OTHERS,
        needs=None,
        has_everything=False,
    ):
        """`needs` says how often which kinds of the tally must happen. The default is each once.

        `has_everything` turns on `chaos_features.py`, which makes each start and swap dearer.
        """
        self.rig, self.seed, self.plant, self.needs = Rig(folder), seed, plant, needs
        self.has_everything = has_everything
        self.flags, self.env = chaos_features.prepare(self.rig) if has_everything else ([], {})
        self.deployer = Deployer(has_everything)
        self.has_small_disk = os.path.ismount(self.rig.state)
        is_possible = {"full disks": self.has_small_disk, "template freezes": FORKS}
        self.others = [name for name in others if is_possible.get(name, True)]
        self.wanted = Counter(swaps=swaps, kills=kills, **dict.fromkeys(self.others, rounds))
        # Only the mishaps of a round harm the storage. Without them, such an error is a bug.
        self.excused = (SupervisorUnavailableError, *([StorageFailedError] if rounds else []))
        self.done = Counter()
        self.book, self.processes, self.crashes = [], set(), []
        self.over = threading.Event()
        self.tally = {}
        self._trouble = threading.Lock()  # Its holder alone may kill or start a process.
        self._tags = map(str, itertools.count())
        self._limiter = ()  # What the command of the last start began with.

    def run(self):
        """The ledger's complaints."""
        chaos_bundle.write(self, self.rig.bundle, 0, random.Random(self.seed))
        self.start()
        actors = [self.deployer, Storm.troubler, *ACTORS]
        actors += [chaos_features.visitor] if self.has_everything else []
        threads = [threading.Thread(target=self.act, args=each) for each in enumerate(actors)]
        for thread in threads:
            thread.start()
        self.wait_for(lambda: self.is_in_overtime, 3600, 0.05)
        self.wait_for(lambda: not self.missing(self.facts()), OVERTIME, 1)
        self.over.set()
        for thread in threads:
            thread.join()
        try:
            self.crashes += self.leftovers() if self.has_everything else []
            self.kill()  # What counts is what was stored.
            self.start()
            with contextlib.suppress(AssertionError):  # The ledger says which are stuck.
                until(lambda: self.release_waiting() == 0)
            # This waits until the leftover sessions have ended.
            self.rig.client.open_session(self.begin())
            jobs = {each.id: each.state for each in self.rig.client.jobs()}
            self.collect_results(jobs)
            history = [each.generation for each in reversed(self.rig.client.history())]
            self.note_family()
            self.rig.stop()
        finally:
            self.rig.kill()
        with contextlib.suppress(AssertionError):
            until(lambda: not any(map(_is_running, self.processes)))
        left = [each.pid for each in self.processes if _is_running(each)]
        faults = self.crashes + [each["traceback"] for each in self.rig.log("internal_error")]
        facts = self.facts()
        faults += chaos_leftovers.secrets_in(self.rig) if self.has_everything else []
        unseen = [f"the run had too few {kind}" for kind in self.missing(facts)]
        return faults + ledger.check(facts, jobs, history, left) + unseen

    def leftovers(self):
        """What the supervisor still holds of the storm, once it serves a new version in peace."""
        self.await_start()
        with contextlib.closing(Rig(self.rig.folder / "yardstick")) as fresh:
            chaos_bundle.write(self, fresh.bundle, next(self.deployer.versions), random.Random(0))
            chaos_features.write_surroundings(self.rig, 3 * next(self.deployer.surroundings))
            self.rig.client.deploy(fresh.bundle)
            flags, env = chaos_features.prepare(fresh)
            # Under a low limit a supervisor has a relay, with descriptors and a socket of its own.
            fresh.start(*flags, env=env, prefix=self._limiter)
            return chaos_leftovers.surplus(self.rig, fresh)

    @property
    def is_in_overtime(self):
        return self.done >= self.wanted

    def wait_for(self, condition, seconds, step):
        deadline = time.monotonic() + seconds
        while not (self.over.is_set() or condition()) and time.monotonic() < deadline:
            self.over.wait(step)

    def facts(self):
        return ledger.Facts(self.book, self.rig.folder / "ledger")

    def missing(self, facts):
        self.tally = tally(facts) | (tally_of_features(facts) if self.has_everything else {})
        possible = [kind for kind in self.tally if self.wanted["kills"] or kind not in OF_KILLS]
        needs = dict.fromkeys(possible, 1) if self.needs is None else self.needs
        return [kind for kind, times in needs.items() if self.tally[kind] < times]

    def begin(self):
        """The tag for a request that is about to be made."""
        tag = next(self._tags)
        self.book.append(("began", tag, time.monotonic()))
        return tag

    @contextlib.contextmanager
    def booked(self, kind, *before, after=()):
        """Book when something began and ended. It is there, still open, in the meantime."""
        entry = [kind, *before, time.monotonic(), math.inf, *after]
        self.book.append(entry)
        try:
            yield
        finally:
            entry[len(before) + 2] = time.monotonic()

    @contextlib.contextmanager
    def calm(self):
        """The supervisor has started, and no mishap begins."""
        with self._trouble:
            self.await_start()
            yield

    def act(self, number, actor):
        dice = random.Random(f"{self.seed}-{number}")
        try:
            with Client(self.rig.state) as client:
                while not self.over.is_set():
                    try:
                        actor(self, dice, client)
                    except self.excused:
                        self.over.wait(0.05)
        except Exception as error:
            self.crashes.append(f"{actor.__name__} met {error!r}")
            self.over.set()

    def start(self, descriptors=None):
        planted = f"{PLANTED.get(self.plant, '')}\nfrom genswap._cli import main\nmain()"
        self._limiter = limited(f"-n {descriptors}") if descriptors else ()
        self.book.append(("start", time.monotonic(), descriptors))
        self.rig.launch(
            *self.flags, env=self.env, program=[sys.executable, "-c", planted], prefix=self._limiter
        )

    def has_started_or_exited(self):
        if self.rig.process.poll() is not None:
            return "exited"
        with contextlib.suppress(SupervisorUnavailableError):
            return self.rig.client.status().generation and "started"

    def await_start(self):
        assert until(self.has_started_or_exited) == "started"

    def kill(self):
        assert self.rig.process.poll() is None, "the supervisor has died by itself"
        self.note_family()
        with self.booked("outage", after=["kill"]):
            self.rig.kill()

    def stop(self):
        self.note_family()
        with self.booked("outage", after=["stop"]):
            self.rig.process.terminate()
            assert self.rig.process.wait(PATIENCE) == 0

    def troubler(self, dice, client):
        # Mishaps keep pace with swaps, so that both are spread over the whole run.
        self.over.wait(dice.uniform(0.02, 0.4))
        share = self.done["swaps"] / self.wanted["swaps"]
        if not self.is_in_overtime:
            share = min(1, share)
        due = [it for it in ("kills", *self.others) if self.done[it] < self.wanted[it] * share]
        if not due:
            return
        counted = name = dice.choice(due)
        if counted == "kills":
            often = ["worker kills", "replica kills", "supervisor kills"]
            name = dice.choice(
                [it for it in often if not self.done[it]] or [*mishaps.KILLS, *often]
            )
        mishap, *arguments = (mishaps.KILLS | mishaps.OTHERS)[name]
        with self._trouble:
            if mishap(self, dice, *arguments):
                self.done.update({counted, name})

    def release_waiting(self):
        with contextlib.suppress(GenswapError):
            # `status` counts no job until it is restored, but this list is of what is stored.
            stored = self.rig.client.jobs(1000)
            for info in stored:
                if info.ask:
                    self.rig.client.job(info.id).answer(True)
            status = self.rig.client.status()
            unsettled = not status.generation or any(
                p.state != "ready" for p in status.plugins.values()
            )
            return sum(info.state not in ledger.ENDED for info in stored) + unsettled

    def collect_results(self, jobs):
        generators = {each[1].tag for each in self.book if each[0] == "generator job"}
        for _, tag, id in [each for each in self.book if each[0] == "job"]:
            if jobs.get(id) == "completed" or (tag in generators and id in jobs):
                self.collect_result(tag, id, "items" if tag in generators else "result")

    def collect_result(self, tag, id, kind):
        try:
            self.book.append((kind, tag, self.rig.client.job(id).result(timeout=PATIENCE)))
        except GenswapError as error:
            if isinstance(error, StorageFailedError) and "is damaged" in error.message:
                self.book.append(("damaged result", tag))
            else:
                self.book.append(("job error", tag, error.message))

    def note_family(self):
        family = psutil.Process(self.rig.process.pid).children(recursive=True)
        self.processes.update(family)
        return family


def _is_running(process):
    return process.is_running() and alive(process.pid)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--swaps", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--plant", choices=list(PLANTED))
    parser.add_argument("--folder", help="where to keep the files")
    options = parser.parse_args()
    folder = options.folder = options.folder or tempfile.mkdtemp(prefix="genswap-chaos-")
    state = os.path.join(folder, "state")
    if not os.path.ismount(state) and can_unshare("-rm"):
        # A disk that can be filled, in a mount namespace that ends with this run.
        os.mkdir(state)
        script = 'mount -t tmpfs -o size=128m tmpfs "$0" && exec "$@"'
        again = [sys.executable, *sys.argv, f"--folder={folder}"]
        os.execvp("unshare", ["unshare", "-rm", "sh", "-c", script, state, *again])
    storm = Storm(**vars(options), has_everything=True)
    if not storm.has_small_disk:
        print("The disk is never full in this run, since that takes `unshare -rm`.")
    complaints = storm.run()
    booked = Counter(entry[0] for entry in storm.book)
    plain = {"results": "result", "raw replies": "replies", "jobs": "job", "sessions": "session"}
    counts = dict(sorted(storm.done.items())) | {name: booked[it] for name, it in plain.items()}
    for kind, count in (counts | storm.tally).items():
        print(f"{count:>9,} {kind}")
    print(*complaints[:20] or ["The ledger balances."], f"The files are in {folder}.", sep="\n")
    sys.exit(bool(complaints))
