"""A seeded storm of calls, jobs, sessions, deploys and `mishaps.py`, checked by `ledger.py`.

python tests/support/chaos.py [--seed N] [--swaps N] [--kills N] [--rounds N] [--plant BUG]

Each round has one of every mishap that is not a kill. The seed fixes what each actor tries.
The kernel still chooses how they interleave.
"""

import argparse
import contextlib
import itertools
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter

import ledger
import mishaps
import psutil
import zmq
from raw import Raw
from rig import FORKS, Rig, alive, can_unshare, limited, until

import genswap
from genswap import Client, GenswapError, StorageFailedError, SupervisorUnavailableError

PLUGIN = """
import json
VERSION = {version}
def record(*entry):
    file = os.open("ledger", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(file, json.dumps(entry).encode() + b"\\n")
    os.close(file)
@plugin.setup
def up(): {setup}
@plugin.cleanup
def down(): {cleanup}
@plugin.hook("session_end")
def ended(value): record("session_end", value["session"], value["reason"])
@plugin.tool
def version(): return VERSION
@plugin.tool(retries=20)
def work(tag: str, ctx: Context, pause: float = 0, flaky: bool = False, asks: bool = False):
    record("attempt", tag, ctx.attempt)
    if flaky and ctx.attempt == 1: raise Abort
    if asks: ctx.ask(tag); record("allowed", tag)
    ctx.sleep(pause)
    try: other = ctx.call("b.version")
    except __import__("genswap").WorkerCrashedError: raise Abort
    read = lambda name: open(os.path.dirname(__file__) + "/" + name).read()
    record("files", tag, VERSION, read("version"), read("same"), read("large")[-4:])
    record("versions", tag, VERSION, other, ctx.settings["version"])
    return tag
"""
# Bugs to plant in the supervisor, to show that the ledger can fail.
PLANTED = {
    "mixed-generations": """
from genswap.supervisor.calls.machine import Calls
real = Calls.child
def child(self, *arguments):
    call = real(self, *arguments)
    call.generation = self._routing.live
    return call
Calls.child = child
""",
    "forgotten-decline": """
from genswap.supervisor.tables import job_tables
real = job_tables.end
job_tables.end = lambda *given, **it: it["state"] == "declined" or real(*given, **it)
""",
    "unchecked-results": """
from genswap.supervisor.tables import job_tables
job_tables._is_intact = lambda *note: True
""",
    "unchecked-files": """
from genswap.supervisor.storage.blobs import Blobs
Blobs._verified = lambda self, file, rows: rows.get(file.digest, f"{self._folder}/{file.digest}")
""",
}


class Storm:
    def __init__(self, folder, seed, swaps, kills, rounds=0, plant=None, others=mishaps.OTHERS):
        self.rig, self.seed, self.plant = Rig(folder), seed, plant
        self.has_small_disk = os.path.ismount(self.rig.state)
        is_possible = {"full disks": self.has_small_disk, "template freezes": FORKS}
        self.others = [name for name in others if is_possible.get(name, True)]
        self.wanted = Counter(swaps=swaps, kills=kills, **dict.fromkeys(self.others, rounds))
        self.done = Counter()
        self.book, self.processes, self.crashes = [], set(), []
        self.over = threading.Event()
        self._tags = map(str, itertools.count())

    def run(self):
        """The ledger's complaints."""
        self.write(0, random.Random(self.seed), self.rig.bundle, sound=True)
        self.start()
        actors = [
            self.deployer,
            self.troubler,
            self.raw_caller,
            self.caller,
            self.owner,
            self.owner,
        ]
        threads = [threading.Thread(target=self.act, args=each) for each in enumerate(actors)]
        for thread in threads:
            thread.start()
        self.over.wait(3600)
        self.over.set()
        for thread in threads:
            thread.join()
        try:
            self.kill()  # What counts is what was stored.
            self.start()
            with contextlib.suppress(AssertionError):  # The ledger says which are stuck.
                until(lambda: self.release_waiting() == 0)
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
        return faults + ledger.check(self.book, self.rig.folder / "ledger", jobs, history, left)

    def act(self, number, actor):
        dice = random.Random(f"{self.seed}-{number}")
        try:
            with Client(self.rig.state) as client:
                while not self.over.is_set():
                    try:
                        actor(dice, client)
                    except (SupervisorUnavailableError, StorageFailedError):
                        self.over.wait(0.05)
                    if self.done >= self.wanted:
                        self.over.set()
        except Exception as error:
            self.crashes.append(f"{actor.__name__} met {error!r}")
            self.over.set()

    def start(self, descriptors=None):
        planted = f"{PLANTED.get(self.plant, '')}\nfrom genswap._cli import main\nmain()"
        prefix = limited(f"-n {descriptors}") if descriptors else ()
        self.rig.launch(program=[sys.executable, "-c", planted], prefix=prefix)

    def has_started_or_exited(self):
        if self.rig.process.poll() is not None:
            return "exited"
        with contextlib.suppress(SupervisorUnavailableError):
            return self.rig.client.status().generation and "started"

    def kill(self):
        assert self.rig.process.poll() is None, "the supervisor has died by itself"
        self.note_family()
        self.rig.kill()

    def write(self, version, dice, folder, sound):
        broken = ["raise ValueError", "os._exit(1)", "1 /"]
        for name in "ab":
            setup = "pass" if sound or name == "a" else dice.choice(broken)
            cleanup = dice.choice(["pass", "pass", "raise ValueError", "os._exit(2)"])
            self.rig.plugin(
                name, PLUGIN.format(version=version, setup=setup, cleanup=cleanup), folder
            )
        self.rig.file("version", f"version {version}", folder)
        if not (folder / "same").exists():
            self.rig.file("same", "same", folder)
            self.rig.file("large", "." * 2**20 + "ends", folder)
        self.rig.file("genswap.toml", f"retire_after = 2\n[settings]\nversion = {version}", folder)

    def deployer(self, dice, client):
        self.over.wait(dice.uniform(0, 0.04))
        roll, folder = dice.random(), self.rig.folder / "next"
        self.write(int(next(self._tags)) + 1, dice, folder, sound=roll > 0.3)
        with contextlib.suppress(genswap.DeployFailedError, genswap.NotFoundError):
            receipt = client.rollback() if roll < 0.15 else client.deploy(folder)
            if receipt.changed:
                self.book.append(("deployed", receipt.generation))
                self.done["swaps"] += 1

    def troubler(self, dice, client):
        # Mishaps keep pace with swaps, so that both are spread over the whole run.
        self.over.wait(dice.uniform(0.02, 0.4))
        share = min(1, self.done["swaps"] / self.wanted["swaps"])
        due = [it for it in ("kills", *self.others) if self.done[it] < self.wanted[it] * share]
        if not due:
            return
        counted = name = dice.choice(due)
        if counted == "kills":
            name = dice.choice([*mishaps.KILLS, "worker kills", "worker kills", "supervisor kills"])
        mishap, *arguments = (mishaps.KILLS | mishaps.OTHERS)[name]
        if mishap(self, dice, *arguments):
            self.done.update({counted, name})

    def caller(self, dice, client):
        tag, session = next(self._tags), None
        if dice.random() < 0.1:
            session = client.open_session(tag)
            self.book.append(("session", tag))
        with contextlib.suppress(GenswapError):
            self.book.append(
                ("result", tag, (session or client).call("a.work", self.order(tag, dice)))
            )
        self.over.wait(0.005)

    def raw_caller(self, dice, client):
        """Counts replies on the wire, where no client library could hide a second one."""
        pid = client.status().pid
        with Raw(self.rig.state, reconnect_ivl=2**30, rcvtimeo=200) as raw:
            try:
                raw.ask("ping")
            except zmq.Again:
                return  # During a flood a new connection is refused, and is owed nothing.
            tags = [next(self._tags) for _ in range(20)]
            for tag in tags:
                raw.send("call", self.order(tag, dice), name="a.work", id=tag)
            replies, deadline = Counter(), time.monotonic() + 60
            while "last" not in replies and alive(pid) and time.monotonic() < deadline:
                with contextlib.suppress(zmq.Again):
                    replies[raw.receive()[0]["id"]] += 1
                    if replies.total() == len(tags):
                        raw.send("ping", id="last")
        self.book += [("replies", tag, replies[tag], not alive(pid)) for tag in tags]

    def owner(self, dice, client):
        tag, asks = next(self._tags), dice.random() < 0.5
        job = client.start("a.work", {**self.order(tag, dice), "asks": asks}, durable=True)
        self.book.append(("job", tag, job.id))
        if asks and next(each for each in job.events() if each.kind != "retry").kind == "ask":
            allow = dice.random() < 0.5
            with contextlib.suppress(genswap.BadRequestError):
                job.answer(allow)
                if not allow:
                    self.book.append(("stopped", tag, "declined", job.info().attempt))
        elif dice.random() < 0.5:
            self.over.wait(dice.uniform(0, 0.03))
            if job.cancel():
                self.book.append(("stopped", tag, "cancelled", job.info().attempt))
        self.over.wait(0.02)

    def order(self, tag, dice):
        return {"tag": tag, "pause": dice.choice([0, 0.01, 0.06]), "flaky": dice.random() < 0.1}

    def release_waiting(self):
        with contextlib.suppress(GenswapError):
            for info in self.rig.client.jobs(1000):
                if info.ask:
                    self.rig.client.job(info.id).answer(True)
            status = self.rig.client.status()
            unsettled = not status.generation or any(
                p.state != "ready" for p in status.plugins.values()
            )
            return status.jobs + unsettled

    def collect_results(self, jobs):
        for _, tag, id in [each for each in self.book if each[0] == "job"]:
            if jobs.get(id) == "completed":
                try:
                    self.book.append(("result", tag, self.rig.client.job(id).result()))
                except StorageFailedError:
                    self.book.append(("damaged result", tag))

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
    storm = Storm(**vars(options))
    if not storm.has_small_disk:
        print("The disk is never full in this run, since that takes `unshare -rm`.")
    complaints = storm.run()
    print(dict(storm.done), dict(Counter(entry[0] for entry in storm.book)))
    print(*complaints[:20] or ["The ledger balances."], f"The files are in {folder}.", sep="\n")
    sys.exit(bool(complaints))
