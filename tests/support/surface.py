"""Describes all that a user's program can depend on, as nested maps.

`test_releases.py` holds today's description against the one that each release left in
`fixtures/`. To leave one for a release, run this file on that release's commit.
"""

import inspect
import json
import sys
import tempfile

import click
import msgpack
import msgspec
from raw import Raw
from rig import REPO, Rig, until

import genswap
import genswap.temporal
import genswap.testing
from genswap._cli import _genswap
from genswap.protocol import ops
from genswap.protocol.bundle import config
from genswap.protocol.wire import Reply, Request
from genswap.supervisor.api.operations import CALLING


def names(rig):
    """The public classes and functions, with their members and signatures."""
    public = {name: getattr(genswap, name) for name in genswap.__all__}
    for label, module in (("testing", genswap.testing), ("temporal", genswap.temporal)):
        public |= {f"{label}.{name}": getattr(module, name) for name in module.__all__}
    # These have no public name, but users are handed them.
    handed = {
        "Context.log": genswap.Context.log.fget,
        "Context.stream": genswap.Context.stream,
        "AsyncContext.stream": genswap.AsyncContext.stream,
        "Client.events": genswap.Client.events,
        "AsyncClient.events": genswap.AsyncClient.events,
    }
    for name, function in handed.items():
        public[f"result of {name}"] = inspect.get_annotations(function, eval_str=True)["return"]
    return {name: _definition(value) for name, value in public.items()}


def _definition(value):
    if not inspect.isclass(value):
        return _signature(value)
    described = {
        "bases": {
            base.__name__: True
            for base in value.__mro__[1:]
            if base.__name__ in genswap.__all__ or base.__module__ == "builtins"
        },
        "members": {name: _member(value, name) for name in _members_of(value)},
    }
    if issubclass(value, msgspec.Struct):
        described["fields"] = _fields(msgspec.inspect.type_info(value))
    return described


def _members_of(kind):
    special = ("__enter__", "__exit__", "__iter__", "__next__")
    special += ("__aenter__", "__aexit__", "__aiter__", "__anext__", "__await__")
    # Users make only these themselves, so the other constructors are private.
    made = ("Abort", "AsyncClient", "Client", "Deny", "Plugin", "Supervisor", "ServeBundle")
    if kind.__name__ in made or issubclass(kind, genswap.GenswapError):
        special += ("__call__",) if kind.__name__ == "ServeBundle" else ("__init__",)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("genswap")]
    found = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in found if name in special or not name.startswith("_"))


def _member(kind, name):
    value = getattr(kind, name, None)
    if inspect.isroutine(value) and callable(value):
        return _signature(value)
    return value if name == "code" else "attribute"


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        "awaited": inspect.iscoroutinefunction(function),
        "required": [each.name for each in parameters if _is_required(each)],
        "parameters": {
            each.name: f"{each.kind.description} {'' if each.kind is each.KEYWORD_ONLY else place}"
            + ("" if each.default is each.empty else f" = {each.default!r}")
            for place, each in enumerate(parameters)
        },
    }


def _is_required(parameter):
    is_rest = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_rest


def _fields(info):
    return {field.name: {"types": _types(field.type)} for field in info.fields}


def _types(info):
    """Each type that a field may have, with the fields of those that are records."""
    if isinstance(info, msgspec.inspect.UnionType):
        return {name: shape for each in info.types for name, shape in _types(each).items()}
    if isinstance(info, msgspec.inspect.StructType):
        return {"record": _fields(info)}
    inner = getattr(info, "item_type", None) or getattr(info, "value_type", None)
    return {type(info).__name__: _types(inner) if inner else {}}


def commands(rig):
    """Each subcommand with its flags and arguments."""
    return _command(_genswap)


def _command(command):
    described = {"required": [each.name for each in command.params if each.required]}
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for parameter in command.params:
        info = parameter.to_info_dict()
        traits = {key: info.get(key) for key in ("nargs", "multiple", "is_flag", "envvar")}
        # click has changed how it marks a missing default, so only a real one is noted.
        default = info["default"]
        traits["default"] = default if isinstance(default, str | int | float) and default else None
        traits["choices"] = dict.fromkeys(info["type"].get("choices", ()), True)
        is_argument = parameter in arguments
        for word in [f"argument {arguments.index(parameter)}"] if is_argument else info["opts"]:
            described[word] = traits
        described |= dict.fromkeys(info["secondary_opts"], traits)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            described[name] = _command(command.get_command(context, name))
    return described


def settings(rig):
    """The keys of `genswap.toml`, with their types and defaults."""
    parsed = config.parse(b"[plugins.app]", "genswap.toml")
    return {
        "keys": _fields(msgspec.inspect.type_info(type(parsed))),
        "defaults": {**msgspec.structs.asdict(parsed), "plugins": {}},
        "plugin defaults": msgspec.structs.asdict(parsed.plugins["app"]),
    }


FROZEN_BUNDLE = {
    "genswap.toml": b'exclude = ["*.log"]\n[plugins.app]\nthreads = 2\nconfig = { a = 1 }\n',
    "app.py": b"from genswap import Plugin\r\nplugin = Plugin()\r\n",
    "shop/__init__.py": b"from genswap import Plugin\nplugin = Plugin()\n",
    "shop/caf\u00e9.txt": b"\xff\x00",
    "helper.py": b"",
    "run.sh": b"#!/bin/sh\n",
    # None of the rest counts.
    "out.log": b"excluded",
    ".env": b"A=1",
    "app.py~": b"",
    "__pycache__/app.pyc": b"",
    "node_modules/a.js": b"",
}


def identities(rig):
    """The generation ID of a fixed bundle, and the revisions of its plugins."""
    for name, data in FROZEN_BUNDLE.items():
        (rig.bundle / name).parent.mkdir(exist_ok=True)
        (rig.bundle / name).write_bytes(data)
    (rig.bundle / "run.sh").chmod(0o755)
    manifest = rig.json("build", "plugins", state=False)
    status = rig.start().status()
    return {
        "built": manifest["generation"],
        "files": manifest["files"],
        "served": status.generation,
        "revisions": {name: plugin.revision for name, plugin in status.plugins.items()},
    }


WIRE_PLUGIN = """
@plugin.tool
def work(ctx: Context) -> int:
    "Takes every turn that a call can."
    if ctx.attempt == 1: raise Abort
    ctx.progress(1)
    ctx.ask("Sure?")
    return 1
@plugin.tool
def fails(): raise ValueError
@plugin.hook("shout")
def shout(value): return value.upper()
"""
SECOND_PLUGIN = """
@plugin.tool
def user(ctx: Context): return dict(ctx.meta)
@plugin.tool
def refuses():
    from genswap import ToolError
    raise ToolError("No such user", kind="not_found", data={"id": 7})
@plugin.tool
def items(): yield 1
@plugin.tool
def resumes(ctx: Context, rows: int):
    if ctx.restored is None:
        ctx.checkpoint(rows)
        raise Abort(retry_after=1)
    return ctx.restored
@plugin.tool
async def withdraws(ctx: AsyncContext):
    asking = asyncio.create_task(ctx.ask("Sure?"))
    await asyncio.to_thread(gate, "asked")
    asking.cancel()
    await ctx.sleep(600)
@plugin.tool
def pauses(): breakpoint()
"""


def wire(rig):
    """Sends every op with every field that it takes, and notes the shape of what comes back."""
    rig.plugin("app", WIRE_PLUGIN)
    rig.start("--debug")
    with Raw(rig.state) as raw:
        talk = _Talk(raw)
        _administer(talk, rig)
        _call(talk)
        _try_candidates(talk, rig)
        _hold(talk, rig)
        _stream(talk)
        _attempt(talk, rig)
        _pause(talk)
        talk("stop", {"reason": "restart"})
    rig.process.wait()
    assert talk.ops == {*ops.ARGUMENTS, *CALLING}, "A release must describe every op."
    # A header's unknown fields are ignored, so a reply alone would not show that one has gone.
    headers = {"request header": Request, "reply header": Reply}
    fields = {label: _fields(msgspec.inspect.type_info(kind)) for label, kind in headers.items()}
    return talk.shapes | fields


def _administer(talk, rig):
    for op in ("ping", "tools", "settings", "doctor"):
        talk(op)
    live = talk("status")["generation"]
    talk.begin("events", events=True)
    talk.hear("events")
    talk("withdraw", {"id": "events"})
    # This call keeps the first generation draining, so that the rollback always keeps its worker.
    waiting = rig.client.start("app.work")
    until(lambda: waiting.info().ask)
    rig.plugin("app", WIRE_PLUGIN + "# An edit.")
    flags = {"dry_run": False, "force": False, "allow_breaking": True, "provisional": False}
    order = {"path": str(rig.bundle), "expect": live, "probation": 0, **flags}
    edited = talk("deploy", order, events=True)["generation"]
    talk("rollback", {"generation": live, "expect": edited})
    waiting.cancel()
    talk("history")
    talk("logs", {"limit": 0})
    empty = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    talk("missing", {"files": {"a.py": [empty, 0, False]}})
    talk("upload", {"pieces": [[empty, 0, b""]]})
    uploaded = {"files": {"a.py": [empty, 0, False]}, "left_out": [".env"]}
    talk("deploy", uploaded, label="deploy of no plugin")


def _call(talk):
    session = talk("open_session", {"id": "chat"})["id"]
    live = talk("status")["generation"]
    header = {"generation": live, "timeout": 30, "session": session, "call_id": "c", "events": True}
    talk.begin("call", name="app.work", **header)
    while (event := talk.hear("call"))["kind"] != "ask":
        pass
    talk("job", {"id": "c"}, label="job, of a call")
    talk("answer", {"id": "c", "allow": True, "ask_id": event["ask_id"]})
    talk.finish("call")
    job = talk("start", name="app.fails", durable=True, key="once")["id"]
    for op in ("result", "job", "cancel"):
        talk(op, {"id": job})
    talk("jobs", {"limit": 1})
    talk("transform", "a", name="shout")
    talk("emit", "a", name="shout")
    talk("call", name="app.work", generation="0" * 16, label="stale call")
    talk("end_session", {"id": session, "reason": "idle"})


def _try_candidates(talk, rig):
    """This leaves the second plugin live."""
    rig.plugin("second", SECOND_PLUGIN)
    order = {"path": str(rig.bundle), "canary": 0}
    candidate = talk("deploy", order, label="deploy of a candidate")["generation"]
    talk("open_session", {}, generation=candidate, label="open_session on a candidate")
    talk("promote", {"expect": candidate, "canary": 0.5}, label="promote to a share")
    talk("promote", {"expect": candidate})
    rig.config("keep_warm = 1")
    talk("discard", {"expect": rig.client.deploy(rig.bundle, canary=0).generation})


def _hold(talk, rig):
    live, session = rig.client.status().generation, rig.client.open_session().id
    hold = talk("hold", generation=live, session=session)["id"]
    for op in ("tools", "settings"):
        talk(op, hold=hold, label=f"{op} of a hold")
    origin = {"meta": {"user": "ada"}, "trace": {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}}
    talk("call", name="second.user", hold=hold, label="held call", **origin)
    talk("call", name="second.refuses", hold=hold, label="call with a ToolError")
    talk("release", {"id": hold})
    talk("call", name="second.user", hold=hold, label="call after a release")
    talk("release", {"id": hold}, label="release of no hold")


def _stream(talk):
    talk("call", name="second.items", stream=True, label="stream")
    talk("call", name="second.items", stream=True, paced=True, call_id="s", label="paced stream")
    talk("taken", {"id": "s", "count": 1})


def _attempt(talk, rig):
    header, args = {"name": "second.resumes", "call_id": "a", "events": True}, {"rows": 7}
    talk.begin("attempt", {"args": args}, **header)
    checkpoint = talk.hear("attempt")["value"]
    talk("confirm", {"id": "a"})
    talk.finish("attempt")
    again = {"args": args, "number": 2, "checkpoint": checkpoint}
    talk("attempt", again, label="later attempt", **header)
    label = "abandoned attempt"
    talk.begin("attempt", {}, name="second.withdraws", call_id="b", events=True, label=label)
    talk.hear(label)
    rig.open("asked")
    talk.hear(label)
    talk("abandon", {"id": "b"})
    talk.finish(label)


def _pause(talk):
    talk.begin("call", name="second.pauses", timeout=30, pausable=True, label="paused call")
    talk.hear("paused call")


class _Talk:
    """Requests on one socket. Each has a label, which is also its ID."""

    def __init__(self, raw):
        self._raw = raw
        self._unread = []
        self.ops = set()
        self.shapes = {}

    def __call__(self, op, *payload, label=None, **header):
        self.begin(op, *payload, label=label, **header)
        return self.finish(label or op)

    def begin(self, op, *payload, label=None, **header):
        self.ops.add(op)
        self._raw.send(op, *payload, id=label or op, **header)

    def hear(self, label):
        return self._next(label)[1]

    def finish(self, label):
        while (message := self._next(label))[0].get("event"):
            pass
        return message[1]

    def _next(self, label):
        while not (found := [each for each in self._unread if each[0]["id"] == label]):
            self._unread.append(self._raw.receive())
        self._unread.remove(found[0])
        header, payload = found[0]
        if header.get("event"):
            label += f" event {payload['kind']}" if isinstance(payload, dict) else " event"
        code = header.get("error", {}).get("code")
        self.shapes[label] = {"code": code, "header": _shape(header), "payload": _shape(payload)}
        return header, payload


def _shape(value):
    if isinstance(value, dict):
        return {key: _shape(each) for key, each in value.items()}
    if isinstance(value, list):
        return {"list of": _shape(value[0])} if value else {}
    return "time" if isinstance(value, msgpack.Timestamp) else type(value).__name__


PARTS = {part.__name__: part for part in (names, commands, settings, identities, wire)}


def lost(released, today, where=""):
    """What `released` has and `today` lacks or has changed. Additions to a map are no loss."""
    if where.endswith("/multiple") and today is True:
        return []  # A flag that may now be repeated still takes one value.
    if not (isinstance(released, dict) and isinstance(today, dict)):
        return [] if released == today else [f"{where} was {released!r} and is {today!r}"]
    return [
        loss
        for key, value in released.items()
        for loss in lost(value, today.get(key, "gone"), f"{where}/{key}")
    ]


if __name__ == "__main__":
    folder = REPO / "tests/fixtures" / f"release-{sys.argv[1]}"
    folder.mkdir()
    for name, part in PARTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            rig = Rig(scratch)
            lines = [f"{json.dumps(key)}: {json.dumps(each)}" for key, each in part(rig).items()]
            rig.close()
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
