"""A deploy warns of what a user would otherwise find out late, and of nothing else."""

import pytest
from rig import PRELUDE, alive, until, version

from genswap import Client

DOTENV = """
import dotenv
dotenv.load_dotenv(os.path.join(os.path.dirname(__file__), ".env"))
@plugin.tool
def word(): return os.getenv("WORD")
@plugin.tool
def files(): return sorted(os.listdir(os.path.dirname(__file__)))
"""


def test_a_env_file_that_is_left_out_is_named_until_exclude_has_a_word_on_it(rig):
    client = rig.serve(app=DOTENV)
    rig.file(".env.example", "")
    rig.file(".other", "")
    assert rig.deploy().warnings == []

    rig.file(".env", "WORD=hello")
    receipt = rig.deploy()
    (warning,) = receipt.warnings
    assert not receipt.changed and 'exclude = ["!.env"]' in warning
    assert rig.logged("deploy_warning")["message"] == warning
    assert warning in rig.cli("deploy", "plugins").stdout
    assert rig.json("deploy", "plugins", "--dry-run")["warnings"] == [warning]

    rig.config('exclude = [".env"]')
    assert (rig.deploy().warnings, client.call("app.word")) == ([], None)
    rig.config('exclude = ["!.env"]')
    assert (rig.deploy().warnings, client.call("app.word")) == ([], "hello")
    assert client.call("app.files") == [".env", "app.py", "genswap.toml"]


def test_the_first_start_logs_it(rig):
    rig.file(".env", "")
    rig.serve(app=version(1))
    assert ".env" in rig.logged("deploy_warning")["message"]


def test_a_watch_deploys_an_edit_of_a_env_file(rig):
    rig.config('exclude = ["!.env"]')
    rig.file(".env", "WORD=old")
    rig.plugin("app", DOTENV)
    client = rig.start("--watch")
    assert client.call("app.word") == "old"
    rig.file(".env", "WORD=new")
    until(lambda: client.call("app.word") == "new")


def test_a_remote_deploy_warns_and_uploads_it_too(rig):
    rig.cli("keygen", "keys", "--client", "ci", "--role", "deploy", state=False)
    rig.plugin("app", DOTENV)
    rig.start("--listen", "tcp://127.0.0.1:*", "--keys", "keys")
    rig.file(".env", "WORD=far")
    with Client(rig.logged("listening")["endpoint"], key=rig.folder / "keys/ci.key_secret") as far:
        assert far.deploy(rig.bundle).warnings == [rig.logged("deploy_warning")["message"]]
        rig.config('exclude = ["!.env"]')
        assert (far.deploy(rig.bundle).warnings, far.call("app.word")) == ([], "far")


WRITES = """
@plugin.tool
def write(name: str):
    path = os.path.join(os.path.dirname(__file__), name)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file: file.write("written")
"""


@pytest.mark.parametrize("name", ["notes.json", "shipped.json", "cache/.deep"])
def test_a_file_written_beside_the_source_is_named_by_the_deploy_that_drops_it(rig, name):
    rig.file("shipped.json", "")
    client = rig.serve(app=version(1, WRITES), other=version(1))
    assert rig.deploy(app=version(2, WRITES)).warnings == []
    client.call("app.write", {"name": name})
    assert rig.deploy(other=version(2)).warnings == []
    pid = rig.pid("app")
    (warning,) = rig.deploy(app=version(3, WRITES)).warnings
    assert name in warning and "data_dir" in warning
    until(lambda: not alive(pid))
    assert rig.deploy(app=version(4, WRITES)).warnings == []
    rig.stop()
    assert [each["message"] for each in rig.log("deploy_warning")] == [warning]


@pytest.mark.parametrize("then", ["a deploy", "a stop"])
def test_one_that_is_written_later_is_named_in_the_log(rig, then):
    client = rig.serve(app=version(1, WRITES + "@plugin.cleanup\ndef save(): write('saved.json')"))
    if then == "a deploy":
        rig.file("app.py", PRELUDE)
        client.deploy(rig.bundle)
    else:
        rig.stop()
    assert "saved.json" in rig.logged("deploy_warning")["message"]
