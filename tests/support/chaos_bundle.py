"""The bundle of a chaos run. Its plugins write down what they do, for `ledger.py` to read.

Every deploy has a version of its own, which is part of the code. An item is its index, the version
of each function that it has passed through, and the tag of its request.
"""

import chaos_features
from ledger import MOST_AHEAD, RETIRE_AFTER

PLUGIN = """
import json
from genswap import ToolError
VERSION = {version}
def record(*entry):
    file = os.open("ledger", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(file, json.dumps(entry).encode() + b"\\n")
    os.close(file)
def witness(tag, ctx): pass
def ran(tag, ctx):
    if ctx.meta.get("tag") != tag != ctx.session: record("wrong meta", tag, ctx.meta)
    seat = f"{{os.getppid()}} {{__file__}} {{witness(tag, ctx)}}"
    where = [VERSION, ctx.generation, os.getpid(), seat, ctx.replica, ctx.session]
    record("ran", tag, time.monotonic(), *where)
@plugin.setup
def up(): {setup}
@plugin.cleanup
def down(): record("cleanup", os.getpid(), VERSION, time.monotonic()); {cleanup}
@plugin.hook("session_start")
def started(value, ctx: Context): ran(value["session"], ctx)
@plugin.hook("session_end")
def ended(value): record("session_end", value["session"], value["reason"])
@plugin.tool
def version(): return VERSION
@plugin.tool
def pid(): return os.getpid()
@plugin.tool(retries=20)
def work(tag: str, ctx: Context, pause: float = 0, flaky: bool = False, asks: bool = False):
    record("attempt", tag, ctx.attempt)
    ran(tag, ctx)
    if flaky and ctx.attempt == 1: raise Abort
    if asks: ctx.ask(tag); record("allowed", tag)
    ctx.sleep(pause)
    try: other = ctx.call("b.version")
    except __import__("genswap").WorkerCrashedError: raise Abort
    read = lambda name: open(os.path.dirname(__file__) + "/" + name).read()
    record("files", tag, VERSION, read("version"), read("same"), read("large")[-4:])
    record("versions", tag, VERSION, other, ctx.settings["version"])
    return tag

def make(index, order, ctx):
    if index == order["at"]:
        if order["fault"] == "raise": raise (ToolError if index % 2 else ValueError)("as ordered")
        if order["fault"] == "abort" and ctx.attempt == 1: raise Abort
    if index == {most_ahead} - 1:
        record("far ahead", order["tag"], time.monotonic())
        if order.get("tells"): open("far-ahead", "w").close()
    if index == order["count"] - 1: record("last item", order["tag"], time.monotonic())
    return [index, VERSION, order["tag"]]
def signed(item): return [*item[:-1], VERSION, item[-1]]
@plugin.tool
def single(order: dict, ctx: Context):
    ran(order["tag"], ctx)
    return [make(0, order, ctx)]
def plain(order: dict, ctx: Context):
    ran(order["tag"], ctx)
    for index in range(order["count"]):
        if order["pause"]: ctx.sleep(order["pause"])
        yield make(index, order, ctx)
async def coroutine(order: dict, ctx: AsyncContext):
    ran(order["tag"], ctx)
    for index in range(order["count"]):
        if order["pause"]: await ctx.sleep(order["pause"])
        yield make(index, order, ctx)
def plain_relay(order: dict, ctx: Context):
    ran(order["tag"], ctx)
    with ctx.stream(order["inner"], dict(order=order)) as items:
        for item in items: yield signed(item)
async def coroutine_relay(order: dict, ctx: AsyncContext):
    ran(order["tag"], ctx)
    async with ctx.stream(order["inner"], dict(order=order)) as items:
        async for item in items: yield signed(item)
def saver(order: dict, ctx: Context):
    ran(order["tag"], ctx)
    record("saver", order["tag"], ctx.restored, time.monotonic())
    for index in range(ctx.restored or 0, order["count"]):
        ctx.sleep(order["pause"])
        yield make(index, order, ctx)
        if index % 3 == 2: ctx.checkpoint(index + 1)
for each in (plain, coroutine, plain_relay, coroutine_relay, saver):
    for prefix in ("", "gated_"): plugin.tool(name=prefix + each.__name__, retries=20)(each)
"""
GATE = """
@plugin.hook("after_call", tools="*.gated_*")
def check(value, ctx: Context):
    order, item = value["args"]["order"], value["result"]
    if item[0] == 0: ran(order["tag"], ctx)
    if order["fault"] == "deny" and item[0] == order["at"]: raise Deny
    return signed(item)
"""
CONFIG = """
retire_after = {retire_after}
keep_warm = {keep_warm}
[settings]
version = {version}
[plugins.a]
replicas = {replicas}
preload = {preload}
[plugins.b]
threads = {threads}
"""


def write(storm, folder, version, dice, sound=True, keep_warm=0, replicas=None, edition=0):
    rig, has_everything = storm.rig, storm.has_everything
    broken = ["raise ValueError", "os._exit(1)", "1 /"]
    for name, extra in (("a", ""), ("b", GATE)):
        setup = "pass" if sound or name == "a" else dice.choice(broken)
        cleanup = dice.choice(["pass", "pass", "raise ValueError", "os._exit(2)"])
        source = PLUGIN.format(version=version, setup=setup, cleanup=cleanup, most_ahead=MOST_AHEAD)
        if has_everything:
            source = (
                chaos_features.IMPORTS + source + chaos_features.ADDITIONS.format(edition=edition)
            )
        rig.plugin(name, source + extra, folder)
    rig.file("version", f"version {version}", folder)
    if not (folder / "same").exists():
        rig.file("same", "same", folder)
        rig.file("large", "." * 2**20 + "ends", folder)
    config = CONFIG.format(
        retire_after=RETIRE_AFTER,
        keep_warm=keep_warm,
        version=version,
        replicas=replicas or dice.choice([1, 1, 1, 2, 2, 3]),
        preload='["lib"]' if has_everything else "true",
        threads=dice.choice([1, 16, 16, 16]),
    )
    if has_everything:
        chaos_features.write_edition(rig, folder, edition)
        config += chaos_features.TABLES
    rig.file("genswap.toml", config, folder)
