"""The rest of genswap's features, which a chaos run turns on beside those of `chaos_bundle.py`.

Two things change slowly. The **edition** is part of the bundle: it is in a preloaded package, an
exclusive plugin and a wrapped MCP server, and most deploys keep it. The **surroundings** are
outside the bundle: an overlay, an env file and an installed library, which all carry one number.
"""

import contextlib
import sys

from ledger import SECRET
from wheels import offline_settings

from genswap import GenswapError
from genswap.supervisor.processes.sandbox.kernel import this_kernel

CAN_CONFINE = not this_kernel().missing()

IMPORTS = "import installed, lib\n"
ADDITIONS = """
EDITION = {edition}
@plugin.tool
def edition(): return EDITION
def witness(tag, ctx):
    secrets = [ctx.config["secret"], os.environ["CHAOS_SECRET"]]
    numbers = [*(int(each.rpartition("-")[2]) for each in secrets), installed.NUMBER]
    record("saw", tag, EDITION, lib.EDITION, *numbers)
    if ctx.config["is_confined"]: record("confined", tag, can_read("forbidden"))
    return numbers  # Other surroundings mean another seat.
def can_read(path):
    try: open(path).close()
    except PermissionError: return False
    return True
@plugin.setup
def blab(ctx: Context): print(ctx.config["secret"], os.environ["CHAOS_SECRET"])
@plugin.every(0.2)
def tick(ctx: Context):
    began = time.monotonic()
    try: ctx.sleep(0.01)
    finally: record("periodic", ctx.plugin, VERSION, began, time.monotonic())
"""
EXCLUSIVE = """
import fcntl, sample
@plugin.setup
def hold_lock(ctx: Context):
    with open(ctx.data_dir / "lock", "w") as lock:
        try: fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with open("ledger", "a") as ledger: ledger.write(f'["lock taken", {{os.getpid()}}]\\n')
        yield
@plugin.tool
def edition(): return {edition}
"""
SERVER = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    result = {{
        "initialize": {{
            **request.get("params", {{}}),
            "capabilities": {{"tools": {{}}}},
            "serverInfo": {{"name": "chaos", "version": "1"}},
        }},
        "tools/list": {{"tools": [{{"name": "edition", "inputSchema": {{"type": "object"}}}}]}},
        "tools/call": {{"content": [{{"type": "text", "text": "{edition}"}}]}},
    }}.get(request["method"])
    answer = {{"result": result}} if result else {{"error": {{"code": -32601, "message": "no"}}}}
    if "id" in request:
        print(json.dumps({{"jsonrpc": "2.0", "id": request["id"], **answer}}), flush=True)
"""
TABLES = f"""
[plugins.exclusive]
exclusive = true
uses = []
requires = ["sample==1"]
[plugins.wrapped]
command = ["{sys.executable}", "{{bundle}}/server.py"]
uses = []
"""
OVERLAY = """
[plugins.a]
config = {{ secret = "{secret}", is_confined = false }}
[plugins.b]
config = {{ secret = "{secret}", is_confined = {is_confined} }}
"""
SANDBOX = """
[plugins.b.sandbox]
read = ["site"]
write = ["ledger"]
env = ["CHAOS_SECRET", "PYTHONPATH"]
hooks = ["session_start", "session_end", "after_call"]
"""


def prepare(rig):
    """Write what the first start needs, and return the flags and variables of every start."""
    for name in ("ledger", "forbidden"):
        rig.file(name, "", rig.folder)
    (rig.folder / "tmp").mkdir()
    write_surroundings(rig, 0)
    flags = ["--overlay=overlay.toml", "--env-file=secrets.env", "--http=127.0.0.1:0", "--debug"]
    places = {"PYTHONPATH": str(rig.folder / "site"), "TMPDIR": str(rig.folder / "tmp")}
    return flags, places | offline_settings(rig)


def write_edition(rig, folder, edition):
    rig.file("lib/__init__.py", f"EDITION = {edition}\n", folder)
    rig.file("server.py", SERVER.format(edition=edition), folder)
    rig.plugin("exclusive", EXCLUSIVE.format(edition=edition), folder)


def write_surroundings(rig, number):
    """Two numbers of three confine the plugin `b`, so swaps go in and out of a sandbox."""
    is_confined, secret = CAN_CONFINE and number % 3 < 2, f"{SECRET}-{number}"
    overlay = OVERLAY.format(secret=secret, is_confined=str(is_confined).lower())
    for name, text in {
        "overlay.toml": overlay + SANDBOX * is_confined,
        "secrets.env": f"CHAOS_SECRET={secret}\n",
        "site/installed.py": f"NUMBER = {number}\n",
    }.items():
        # A supervisor may start at any moment, and must not find half a file.
        (rig.folder / name).parent.mkdir(exist_ok=True)
        rig.file("draft", text, rig.folder).replace(rig.folder / name)


def visitor(storm, dice, client):
    """Within one turn, the plugins that seldom change must be of the edition that `a` is of."""
    client.status()
    with contextlib.suppress(GenswapError), client.hold() as turn:
        edition, name = turn.call("a.edition"), dice.choice(["exclusive", "wrapped"])
        storm.over.wait(dice.uniform(0, 0.1))
        storm.book.append(("visit", name, edition, int(turn.call(f"{name}.edition"))))
    storm.over.wait(0.01)
