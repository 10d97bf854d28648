"""Remote clients, with real CURVE on loopback."""

import hashlib
import os

import pytest
from raw import Raw
from rig import PRELUDE, until, version

import genswap
from genswap import Client, UnauthorizedError
from genswap._client.steps import control


@pytest.fixture
def connect(rig):
    for folder, name, role in (
        ("keys", "ci", "deploy"),
        ("keys", "app", "call"),
        ("other", "x", "deploy"),
    ):
        rig.cli("keygen", folder, "--client", name, "--role", role, state=False)
    rig.plugin("app", version(1))
    rig.start("--listen", "tcp://127.0.0.1:*", "--keys", "keys")
    rig.endpoint = rig.logged("listening")["endpoint"]
    return lambda key, **more: Client(rig.endpoint, key=rig.folder / f"{key}.key_secret", **more)


def test_a_remote_deploy_uploads_only_what_is_missing(rig, connect):
    client, said = connect("keys/ci"), []
    (rig.bundle / "large").write_bytes(os.urandom(9_000_000))
    rig.file("empty", "").chmod(0o755)
    client.deploy(rig.bundle, on_progress=said.append)
    rig.plugin("app", version(2))
    receipt = client.deploy(rig.bundle, on_progress=said.append)
    uploads = [each for each in said if each.startswith("uploading")]
    assert uploads == ["uploading 2 of 3 files", "uploading 1 of 3 files"]
    assert connect("keys/app").call("app.version") == 2
    remote = ("--endpoint", rig.endpoint, "--key", "keys/ci.key_secret")
    assert rig.json("deploy", "plugins", *remote, state=False)["changed"] is False
    assert rig.deploy().generation == receipt.generation  # The same ID, however it arrived.


def test_wrong_keys_and_too_small_a_role_are_unauthorized(rig, connect):
    server, wrong = rig.folder / "keys/server.key", rig.folder / "other/server.key"
    for client, said in (
        (connect("other/x", server_key=server), "client key"),
        (connect("keys/ci", server_key=wrong), "server key"),
        (Client(rig.endpoint), "needs a client key"),
    ):
        with pytest.raises(UnauthorizedError, match=said):
            client.call("app.version")
    caller = connect("keys/app")
    for act in (lambda: caller.deploy(rig.bundle), caller.rollback, caller.stop, caller.events):
        with pytest.raises(UnauthorizedError, match="only call"):
            act()

    def is_refused():
        try:
            caller.call("app.version")
        except UnauthorizedError:
            return True

    assert not is_refused()
    (rig.folder / "keys/call/app.key").unlink()
    until(is_refused)


def test_a_remote_peer_names_no_local_path_and_writes_only_in_the_store(rig, connect):
    driver = connect("keys/ci")._driver

    def ask(op, **arguments):
        return driver.run(control(driver, op, arguments))

    with pytest.raises(UnauthorizedError, match="cannot name a path"):
        ask("deploy", path=str(rig.bundle))
    with pytest.raises(genswap.BadRequestError):
        ask("upload", pieces=[["../../escaped", 0, b"x"]])
    digest = hashlib.sha256(b"x").hexdigest()
    ask("upload", pieces=[[digest, 0, b"x"]])
    for path in (
        "../../../escaped",
        str(rig.folder / "escaped"),
        "a/../../../../escaped",
        "a/",
        "\0",
    ):
        with pytest.raises(genswap.BundleInvalidError, match="relative path"):
            ask("deploy", files={path: [digest, 1, False]})
    with pytest.raises(genswap.BundleInvalidError, match="dot file"):
        ask("deploy", files={".hidden": [digest, 1, False]})
    digest = hashlib.sha256(b"z").hexdigest()
    ask("upload", pieces=[[digest, 0, b"y"]])
    with pytest.raises(genswap.BundleInvalidError, match="changed"):
        ask("deploy", files={"data": [digest, 1, False]})
    assert not list(rig.folder.rglob("escaped"))


def test_there_is_no_listening_without_keys_and_no_key_is_overwritten(rig):
    rig.plugin("app", version(1))
    listen = ("run", "plugins", "--listen", "tcp://127.0.0.1:*")
    rig.cli(*listen, code=2)
    assert "genswap keygen" in rig.cli(*listen, "--keys", "keys", code=1).stderr
    rig.cli("keygen", "--client", "a", state=False)
    rig.cli("keygen", "--client", "a", state=False, code=1)
    assert (rig.folder / "keys/a.key_secret").stat().st_mode & 0o077 == 0


BAD_KEYS = {
    "no sign": b"public-key:",
    "cut off": b"curve\n    public-key",
    "short": b'curve\n    public-key = "abc"',
    "not text": b'public-key = "' + b"\xff" * 40 + b'"',
    "empty": b"",
}


def test_bad_key_files_admit_nobody_and_stand_in_the_way_of_nothing(rig, connect):
    revoked = connect("keys/app")
    assert revoked.call("app.version") == 1
    folder = rig.folder / "keys/call"
    for name, data in BAD_KEYS.items():
        (folder / f"{name}.key").write_bytes(data)
    os.mkfifo(folder / "fifo.key")
    (folder / "folder.key").mkdir()
    (folder / "link.key").symlink_to("nowhere")
    (folder / "app.key").unlink()

    with pytest.raises(UnauthorizedError):
        until(lambda: revoked.call("app.version") is None)
    rig.cli("keygen", "keys", "--client", "new", state=False)
    assert connect("keys/new").call("app.version") == 1
    rig.logged("key_unusable", 8)
    named = sorted(os.path.basename(each["file"]) for each in rig.log("key_unusable"))
    assert named == sorted(f"{name}.key" for name in (*BAD_KEYS, "fifo", "folder", "link"))
    assert rig.problems() == {"keys"}
    with pytest.raises(UnauthorizedError, match="cannot be read"):
        Client(rig.endpoint, key=folder / "no sign.key").status()
    rig.stop()


class Uploading:
    """A bundle whose one plugin is sent in three pieces."""

    def __init__(self, number):
        self.data = f"{PRELUDE}{version(number)}".encode()
        self.digest = hashlib.sha256(self.data).hexdigest()

    def piece(self, raw, number, data=None):
        start, size = number * 100, 100 if number < 2 else 1000
        pieces = [[self.digest, start, data or self.data[start : start + size]]]
        assert raw.ask("upload", {"pieces": pieces})[0]["ok"]

    def deploy(self, raw, **options):
        files = {"app.py": [self.digest, len(self.data), False]}
        return raw.ask("deploy", {"files": files, **options})[0].get("error")


@pytest.mark.parametrize("dry_run", [False, True], ids=["a deploy", "a dry run"])
def test_an_upload_is_disturbed_by_no_other_upload_or_deploy(rig, dry_run):
    client, file = rig.serve(app=version(1)), Uploading(2)
    with Raw(rig.state) as a, Raw(rig.state) as b, Raw(rig.state) as wrong:
        for raw, number in ((a, 0), (a, 1), (b, 0), (a, 2)):
            file.piece(raw, number)
            file.piece(wrong, 0, b"something else")
        assert file.deploy(a, dry_run=dry_run) is None
        for number in (1, 2):
            file.piece(b, number)
        assert file.deploy(b) is None
    assert client.call("app.version") == 2


def test_a_hook_may_upload_each_piece_on_a_connection_of_its_own(rig):
    client, file = rig.serve(app=version(1)), Uploading(2)
    for number in range(3):
        with Raw(rig.state) as raw:
            file.piece(raw, number)
    with Raw(rig.state) as raw:
        assert file.deploy(raw, expect="another")["code"] == "PLUGIN_BUNDLE_STALE"
        assert file.deploy(raw) is None
    assert client.call("app.version") == 2
