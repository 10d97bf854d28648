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
    from genswap.protocol import errors, ops, values, wire
    from genswap.protocol.bundle.reader import BundleReader
    from genswap.protocol.bundle.tree import File, Tree, hash_files

NAMES = ("genswap.toml", "a.py", "helper.py", "b/__init__.py", "b/inner.py")
SEPARATOR = b"\n%%\n"
SEEDS = {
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


if __name__ == "__main__":
    import pathlib
    import tempfile

    target = sys.argv.pop(1)
    corpus = pathlib.Path(tempfile.mkdtemp(prefix="genswap-fuzz-"))
    for number, seed in enumerate(SEEDS[target]):
        (corpus / str(number)).write_bytes(seed)
    options = [str(corpus), "-rss_limit_mb=512", f"-artifact_prefix={corpus}/"]
    atheris.Setup([*sys.argv, *options], {"wire": check_wire, "bundle": check_bundle}[target])
    atheris.Fuzz()
