"""Remote clients, with real CURVE on loopback."""

import hashlib
import os

import pytest
from rig import until, version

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
