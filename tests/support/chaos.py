"""A seeded storm of calls, jobs, sessions, deploys and SIGKILLs, checked by `ledger.py`.

python tests/support/chaos.py [--seed N] [--swaps N] [--kills N] [--plant BUG]

The seed fixes what each actor tries. The kernel still chooses how they interleave.
"""

import argparse
import contextlib
import itertools
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter

import ledger
import psutil
import zmq
from raw import Raw
from rig import Rig, alive, until

import genswap
from genswap import Client, GenswapError, SupervisorUnavailableError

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
job_tables.end = lambda db, id, notes, **it: it["state"] == "declined" or real(db, id, notes, **it)
""",
}


class Storm:
    def __init__(self, folder, seed, swaps, kills, plant=None):
        self.rig, self.seed, self.plant = Rig(folder), seed, plant
        self.wanted, self.done = Counter(swaps=swaps, kills=kills), Counter()
        self.book, self.processes, self.crashes = [], set(), []
        self.over = threading.Event()
        self._tags = map(str, itertools.count())

    def run(self):
        """The ledger's complaints."""
        self.write(0, random.Random(self.seed), self.rig.bundle, sound=True)
        self.start()
        actors = [self.deployer, self.killer, self.raw_caller, self.caller, self.owner, self.owner]
        threads = [threading.Thread(target=self.act, args=each) for each in enumerate(actors)]
        for thread in threads:
            thread.start()
        self.over.wait(3600)
        self.over.set()
        for thread in threads:
            thread.join()
        try:
            self.note_family()
            self.rig.kill()  # What counts is what was stored.
            self.start()
            with contextlib.suppress(AssertionError):  # The ledger says which are stuck.
                until(lambda: self.release_waiting() == 0)
            jobs = {each.id: each.state for each in self.rig.client.jobs()}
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
                    except SupervisorUnavailableError:
                        self.over.wait(0.05)
                    if self.done >= self.wanted:
                        self.over.set()
        except Exception as error:
            self.crashes.append(f"{actor.__name__} met {error!r}")
            self.over.set()

    def start(self):
        rig = self.rig
        planted = f"{PLANTED.get(self.plant, '')}\nfrom genswap._cli import main\nmain()"
        rig.launch(program=[sys.executable, "-c", planted])

    def write(self, version, dice, folder, sound):
        broken = ["raise ValueError", "os._exit(1)", "1 /"]
        for name in "ab":
            setup = "pass" if sound or name == "a" else dice.choice(broken)
            cleanup = dice.choice(["pass", "pass", "raise ValueError", "os._exit(2)"])
            self.rig.plugin(
                name, PLUGIN.format(version=version, setup=setup, cleanup=cleanup), folder
            )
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

    def killer(self, dice, client):
        # Kills keep pace with swaps, so that both are spread over the whole run.
        self.over.wait(dice.uniform(0.02, 0.4))
        if self.done["kills"] >= self.wanted["kills"] and self.done["swaps"] < self.wanted["swaps"]:
            return
        if self.done["kills"] * self.wanted["swaps"] > self.done["swaps"] * self.wanted["kills"]:
            return
        kind = dice.choice(
            ["worker"] * 3 + ["template", "spare", "warden", "supervisor", "supervisor"]
        )
        family = self.note_family()
        if kind == "supervisor":
            for _ in range(dice.choice([1, 1, 2])):  # The second time, while it is starting.
                self.note_family()
                self.rig.kill()
                self.start()
                time.sleep(dice.uniform(0.1, 0.6))
        else:
            title = "warden.py" if kind == "warden" else f"genswap: {kind}"
            victims = [each for each in family if title in _title(each)]
            if not victims:
                return
            with contextlib.suppress(psutil.Error):
                dice.choice(victims).send_signal(signal.SIGKILL)
        self.done.update(["kills", f"{kind} kills"])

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

    def note_family(self):
        family = psutil.Process(self.rig.process.pid).children(recursive=True)
        self.processes.update(family)
        return family


def _title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _is_running(process):
    return process.is_running() and alive(process.pid)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--swaps", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--plant", choices=list(PLANTED))
    folder = tempfile.mkdtemp(prefix="genswap-chaos-")
    storm = Storm(folder, **vars(parser.parse_args()))
    complaints = storm.run()
    print(dict(storm.done), dict(Counter(entry[0] for entry in storm.book)))
    print(*complaints[:20] or ["The ledger balances."], f"The files are in {folder}.", sep="\n")
    sys.exit(bool(complaints))
