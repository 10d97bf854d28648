"""Any bytes get a value or a typed error. `make fuzz` runs this under atheris."""

import contextlib
import hashlib
import sys

if __name__ == "__main__":
    import atheris

    instrumented = atheris.instrument_imports(include=["genswap", "tomllib"])
else:
    instrumented = contextlib.nullcontext()

with instrumented:
    from genswap.protocol import errors, messages, ops, values, wire
    from genswap.protocol.bundle.listing import File, hash_files
    from genswap.protocol.bundle.reader import BundleReader
    from genswap.protocol.bundle.tree import Tree
    from genswap.protocol.outcomes import Reason
    from genswap.protocol.sandbox import inspection, records

NAMES = ("genswap.toml", "a.py", "helper.py", "b/__init__.py", "b/inner.py")
SEPARATOR = b"\n%%\n"
# All that a worker says in a sound life, given the orders of `check_worker`.
LIFE = [
    messages.Hello(1),
    messages.LibrariesLoaded({b"/a": None}),
    messages.TooEarly("a", "b"),
    messages.Loaded([messages.Handler("a", "a", False, False, 1.0, input_schema={"a": [1]})]),
    messages.Ready(["a"], (messages.Step("b"),)),
    messages.Log("info", "plugin_log", {"message": "a", "fields": {"b": 1}}),
    messages.Progress(1, values.NIL),
    messages.Request(1, 1, "ask", "", values.pack({"a": 1}), values.pack({"b": "c"})),
    messages.Request(1, 2, "more", "", values.pack(1)),
    messages.Withdraw(1, 1),
    messages.Returned(1, values.pack([1, "a"])),
    messages.Yielded(2, values.NIL),
    messages.Exhausted(2),
    messages.Raised(3, Reason.ABORT, errors.to_wire(errors.PluginError("a", "b", {"c": [1]})), 1.0),
    messages.Stacks("a"),
    messages.Cleaned(),
]
SEEDS = {
    "worker": [b"".join(piece for each in LIFE for piece in records.pieces_of(each))],
    "wire": [
        wire.encode(wire.Request(1, "1", "call", "a.b", "41aa", timeout=1.5, events=True)),
        wire.encode({"path": "/x", "files": {"a": ["00", 1, True]}, "probation": 1}),
        values.pack({"a": [1, 2.5, None, b"x", {1: "y"}]}),
    ],
    "bundle": [
        SEPARATOR.join(
            [
                b'exclude = ["x"]\n[settings]\na=1\n[plugins.a]\nthreads = 2\nmax_memory = "1MiB"',
                b'# /// script\n# dependencies = ["x"]\n# ///\nimport helper, b.inner\nplugin = 1',
                b"from os import path",
                b"from .inner import plugin",
                b"from .. import x\nplugin = 2",
            ]
        )
    ],
}


def check_wire(data):
    with contextlib.suppress(errors.BadRequestError):
        assert wire.decode_request(data).v == 1
    wire.encode(wire.salvage_id(data))
    for kind in (ops.Deploy, ops.Upload, ops.Answer, ops.Attempt):
        with contextlib.suppress(errors.BadRequestError):
            ops.decode("op", data, kind)
    try:
        value = values.unpack(data)
    except (errors.InvalidArgumentsError, errors.TooLargeError):
        return
    packed = values.pack(value)  # What can be received can be sent on, and is then stable.
    assert values.pack(values.unpack(packed)) == packed


def check_bundle(data):
    contents = dict(zip(NAMES, data.split(SEPARATOR), strict=False))
    files = {
        name: File(hashlib.sha256(each).hexdigest(), len(each), False)
        for name, each in contents.items()
    }
    try:
        bundle = BundleReader().read(Tree("/bundle", hash_files(files), files, {}), contents.get)
    except (errors.BundleInvalidError, errors.DeployFailedError) as error:
        assert error.message and error.remedy
    else:
        assert all(len(spec.revision) == 16 for spec in bundle.plugins.values())


def read_as_supervisor(data, step):
    """The messages that pass if `step` bytes come at a time, and whether a breach follows."""
    reader, inspector, passed = records.Reader(inspection.LONGEST_HEAD), inspection.Inspector(), []
    runs = (messages.Run(id, 1, "", "a", b"", "", 1, None, room=(2, 9)) for id in (1, 2, 3))
    for order in (messages.Load(*[None] * 15), messages.SetUp(b"", 1), *runs):
        inspector.note_sent(order)
    try:
        while data:
            count = min(step, len(data), len(reader.space))
            reader.space[:count], data = data[:count], data[count:]
            for record in reader.took(count):
                passed.append(inspector.check(record))
    except records.Breach:
        return passed, True
    return passed, False


def check_worker(data):
    passed, is_breach = read_as_supervisor(data, len(data))
    slowly, is_breach_slowly = read_as_supervisor(data, 61)
    assert is_breach == is_breach_slowly and (is_breach or len(passed) == len(slowly))
    for message in slowly:  # What has passed can go on to a client, and into the log.
        if type(message) is messages.Raised:
            values.for_json(errors.to_wire(errors.amended(errors.from_wire(message.error), a=1)))
        elif type(message) is messages.Loaded:
            values.for_json(message.handlers)
        elif type(message) is messages.Log:
            values.for_json(message.fields)


if __name__ == "__main__":
    import pathlib
    import tempfile

    target = sys.argv.pop(1)
    corpus = pathlib.Path(tempfile.mkdtemp(prefix="genswap-fuzz-"))
    for number, seed in enumerate(SEEDS[target]):
        (corpus / str(number)).write_bytes(seed)
    options = [str(corpus), "-rss_limit_mb=512", f"-artifact_prefix={corpus}/"]
    checks = {"wire": check_wire, "bundle": check_bundle, "worker": check_worker}
    atheris.Setup([*sys.argv, *options], checks[target])
    atheris.Fuzz()
