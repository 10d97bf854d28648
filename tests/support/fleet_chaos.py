"""A fleet under load, while its machines are deployed to, killed and stopped."""

import argparse
import asyncio
import collections
import json
import random
import sys
import tempfile
import time

from fleet_ledger import Asked, Books, Span, audit
from fleet_rig import Fleet, Server

import genswap

TOOLS = """
import json
VERSION = {version}

def record(ctx, token, what):
    run = [token, what, time.time(), os.environ["MACHINE"], ctx.attempt, ctx.generation, VERSION]
    note(json.dumps(run))

@plugin.tool(retries=2)
def work(ctx: Context, token, kind):
    record(ctx, token, f"began {{ctx.restored or 0}}")
    for step in range(ctx.restored or 0, 4 if kind == "steps" else 0):
        yield step
        ctx.checkpoint(step + 1)
        record(ctx, token, f"saved {{step + 1}}")
        ctx.sleep(0.1)
    if kind == "hopeless" or (kind == "flaky" and ctx.attempt < 3):
        record(ctx, token, "aborted")
        raise Abort()
    if kind == "wrong":
        raise ValueError(token)
    if kind in ("allowed", "declined"):
        ctx.ask(token)
        record(ctx, token, "allowed")
        ctx.sleep(0.2)
    if kind == "cancelled":
        gate("never", ctx.sleep)
    yield [token, VERSION]
"""
KINDS = {"plain": 40, "steps": 25, "flaky": 6, "hopeless": 3, "wrong": 5}
KINDS |= {"allowed": 8, "declined": 8, "cancelled": 5}
MISHAPS = ("kill bridge", "kill supervisor", "kill both", "stop bridge", "stop supervisor")
DEPLOYS = ("deploy", "deploy", "deploy one", "broken deploy")
IN_FLIGHT = 30
LONGEST_CALL = 180  # A call that is retried for ever must fail the audit, and not hang the run.


class Chaos:
    def __init__(self, fleet, seed):
        self.fleet, self.random, self.books = fleet, random.Random(seed), Books()
        self.version = 0
        self.spans = {}  # What each machine serves now.
        self.tally = collections.Counter()

    async def run(self, calls):
        self._write()
        for _ in range(3):
            self._serves(self.fleet.add("--slots", "8"))
        self._note_generation(self.fleet.machines[0].generation)
        tokens = iter(range(calls))
        callers = asyncio.gather(*(self._caller(tokens) for _ in range(IN_FLIGHT)))
        todo = []
        while not (await asyncio.wait([callers], timeout=self.random.uniform(0.3, 1.2)))[0]:
            todo = todo or self.random.sample([*MISHAPS, *DEPLOYS], len(MISHAPS + DEPLOYS))
            self.tally[what := todo.pop()] += 1
            await asyncio.to_thread(self._deploy if what in DEPLOYS else self._mishap, what)
        await callers
        self.books.runs = [json.loads(line) for line in self.fleet.notes()]

    async def _caller(self, tokens):
        for token in map(str, tokens):
            [kind] = self.random.choices(list(KINDS), KINDS.values())
            # Most stamps are the newest, and some are an earlier one, which may be stale by now.
            known = list(self.books.versions)
            stamp = self.random.choices([None, known[-1], known[-2:][0]], [60, 37, 3])[0]
            asked = self.books.calls[token] = Asked(kind, stamp, time.time())
            try:
                asked.value = await asyncio.wait_for(self._call(token, asked), LONGEST_CALL)
            except TimeoutError:
                asked.code, asked.message = "NO_END", f"It still ran after {LONGEST_CALL} s."
            except genswap.GenswapError as error:
                asked.code, asked.message = error.code, error.message
            asked.ended = time.time()
            self.tally[asked.code or "completed"] += 1

    async def _call(self, token, asked):
        def on_ask(question):
            asked.questions.append(question)
            return asked.kind == "allowed"

        def call():
            args = {"token": token, "kind": asked.kind}
            asks = on_ask if asked.kind in ("allowed", "declined") else None
            return self.fleet.begin(
                "app.work", args, generation=asked.stamp, key=token, on_ask=asks
            )

        if asked.kind == "cancelled":
            await asyncio.wait([first := call()], timeout=self.random.uniform(0.01, 1))
            first.cancel()
            await asyncio.gather(first, return_exceptions=True)
        return await call()

    def _deploy(self, what):
        fleet, machine = self.fleet, self.random.choice(self.fleet.machines)
        self.version += 1
        self._write("raise ImportError('broken')" if what == "broken deploy" else "")
        if what == "broken deploy":
            fleet.command("deploy", fleet.bundle, code=1)
            return
        changing = [machine] if what == "deploy one" else fleet.machines
        for each in changing:
            self.spans[each].ended = time.time()
        if what == "deploy one":
            machine.deploy()
        else:
            fleet.command("deploy", fleet.bundle)
            self.books.agreed.append((time.time(), self.version))
        self._note_generation(machine.generation)
        for each in changing:
            self._serves(each)

    def _mishap(self, what):
        machine = self.random.choice(self.fleet.machines)
        began = self.spans[machine].ended = time.time()
        {
            "kill bridge": machine.kill_bridge,
            "kill supervisor": machine.kill,
            "kill both": machine.lose,
            "stop bridge": machine.stop_bridge,
            "stop supervisor": machine.stop,
        }[what]()
        polls = len(machine.log("bridge_polling"))
        if machine.process.poll() is not None:
            machine.start(bundle=False)
        if machine.bridge.poll() is not None:
            machine.launch_bridge("--slots", "8")
        machine.logged("bridge_polling", polls + 1)
        self.books.mishaps.append(Span(machine.name, began, time.time()))
        self._serves(machine)

    def _write(self, more=""):
        self.fleet.plugin("app", TOOLS.format(version=self.version) + more)

    def _note_generation(self, generation):
        self.books.versions[generation] = self.version

    def _serves(self, machine):
        self.spans[machine] = Span(machine.generation, time.time())
        self.books.served.append(self.spans[machine])


async def run(fleet, calls, seed):
    chaos = Chaos(fleet, seed)
    await chaos.run(calls)
    return chaos.books, chaos.tally


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder)
        fleet = Fleet(folder, server.address)
        try:
            server.start()
            await fleet.connect()
            books, tally = await run(fleet, options.calls, options.seed)
        finally:
            try:
                fleet.close()
            finally:
                server.stop()
    print(", ".join(f"{count} {what}" for what, count in sorted(tally.items())))
    faults = audit(books)
    print(*faults[:50] or [f"The ledger balances: {len(books.calls):,} calls."], sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
