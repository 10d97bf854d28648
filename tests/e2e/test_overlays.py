"""`--overlay` and `--env-file`: their values reach the plugins, and old ones never linger."""

import os

import pytest
from rig import PATIENCE, until, version

from genswap import BundleInvalidError, DeniedError, DeployFailedError, Supervisor

APP = """
at_import = os.environ.get("KEY")
@plugin.tool
def key(): return at_import
@plugin.tool
def env(names: list[str]): return [os.environ.get(name) for name in names]
@plugin.tool
def config(ctx: Context): return ctx.config
@plugin.tool
def die(): os._exit(1)
"""
FILES = ("--overlay", "prod.toml", "--env-file", ".env")


def write(rig, overlay="", env=""):
    rig.file("prod.toml", overlay, rig.folder)
    rig.file(".env", env, rig.folder)


def serve(rig, overlay="", env="", *words):
    write(rig, overlay, env)
    rig.plugin("app", APP)
    return rig.start(*FILES, *words, env=dict.fromkeys("ABCD", "shell"))


def test_tables_merge_and_the_rest_is_replaced(rig):
    rig.config("""
        [plugins.app]
        config = { a = 1, list = [1, 2], db = { host = "local", port = 1 } }
        env = { C = "bundle", D = "bundle" }
        replicas = 3
        """)
    overlay = """
        [plugins.app]
        config = { b = 2, list = [3], db = { host = "far" } }
        env.D = "overlay"
        replicas = 2
        """
    client = serve(rig, overlay, "B=file\nC=file\nD=file")
    merged = {"a": 1, "b": 2, "list": [3], "db": {"host": "far", "port": 1}}
    assert client.call("app.config") == merged
    assert client.call("app.env", {"names": [*"ABCD"]}) == ["shell", "file", "bundle", "overlay"]
    assert len(client.status().plugins["app"].pids) == 2
    (warning,) = client.deploy(rig.bundle).warnings
    assert "gets 'C' from `env` in genswap.toml" in warning
    assert rig.json("build", rig.bundle, state=False)["generation"] == client.status().generation


def test_a_deploy_restarts_just_the_plugins_whose_values_have_changed(rig):
    rig.plugin("other", version(1))
    client = serve(rig, "plugins.app.config.on = 1")
    assert client.deploy(rig.bundle).started == []
    write(rig, "plugins.app.config.on = true")
    assert rig.problems() == {"overlay"}
    assert client.deploy(rig.bundle).started == ["app"]
    assert client.call("app.config")["on"] is True and rig.problems() == set()
    write(rig, "", "KEY=new")
    assert client.deploy(rig.bundle).started == ["app", "other"]
    assert (client.call("app.config"), client.call("app.key")) == ({}, "new")
    write(rig)
    assert "app" in client.deploy(rig.bundle).started
    assert client.call("app.key") is None


def test_a_rollback_takes_a_warm_worker_only_if_it_has_todays_values(rig):
    rig.config("keep_warm = 600")
    client = serve(rig, env="KEY=old")
    rig.deploy(app=APP + "# edited")
    assert client.rollback().started == []
    rig.deploy()
    write(rig, env="KEY=new")
    assert client.rollback().started == ["app"] and client.call("app.key") == "new"


def test_a_worker_that_crashes_comes_back_with_the_values_of_its_deploy(rig):
    client = serve(rig, env="KEY=old")
    (rig.folder / ".env").unlink()
    assert client.start("app.die").info() and rig.logged("worker_restarted")
    assert client.call("app.key") == "old"


def test_a_job_passes_its_gate_again_if_the_gates_values_have_changed(rig):
    rig.plugin(
        "guard",
        """
        @plugin.hook("before_call")
        def check(call, ctx: Context):
            if ctx.config.get("closed"): raise Deny("closed")
        @plugin.tool(retries=1000)
        def work():
            note("work")
            raise Abort
        """,
    )
    client = serve(rig)
    job = client.start("guard.work", durable=True)
    rig.noted("work")
    write(rig, "plugins.guard.config.closed = true")
    rig.deploy()
    with pytest.raises(DeniedError):
        job.result(PATIENCE)


def test_an_absent_plugin_and_an_outdated_built_in_one_are_warnings(rig):
    rig.plugin("own", APP, rig.folder / "builtins")
    client = serve(rig, "plugins.own.env.KEY = 'old'", "", "--builtins", "builtins")
    assert client.call("own.key") == "old" and not rig.log("deploy_warning")
    write(rig, "plugins.own.env.KEY = 'new'\nplugins.ap.threads = 1")
    absent, built_in = rig.deploy().warnings
    assert "Did you mean 'app'" in absent and "Restart the supervisor" in built_in


@pytest.mark.parametrize("name", ["app", "own"])
def test_replicas_for_an_exclusive_plugin_fail_a_deploy_and_a_start_and_change_nothing(rig, name):
    rig.plugin("own", "", rig.folder / "builtins")
    rig.file("genswap.toml", "plugins.own.exclusive = true", rig.folder / "builtins")
    client = serve(rig, "", "", "--builtins", "builtins")
    rig.config("plugins.app.exclusive = true")
    live = rig.deploy().generation
    write(rig, f"[plugins.{name}]\nreplicas = 2")
    with pytest.raises(BundleInvalidError, match=rf"prod\.toml, line 2: {name} is `exclusive`"):
        rig.deploy(app=APP + "# edited")
    assert client.call("app.key") is None
    rig.stop()
    assert rig.launch(*FILES, "--builtins", "builtins", bundle=False).wait(PATIENCE) == 1
    assert rig.start(bundle=False).status().generation == live


def test_a_variable_that_is_missing_has_the_flag_as_its_remedy(rig):
    rig.serve(app=APP)
    with pytest.raises(DeployFailedError, match="--env-file"):
        rig.deploy(app="os.environ['NO_SUCH_KEY']")


def test_a_supervisor_in_a_program_takes_them_too(rig):
    write(rig, "plugins.app.config.a = 1", "KEY=k")
    rig.plugin("app", APP)
    files = {"overlay": rig.folder / "prod.toml", "env_file": rig.folder / ".env"}
    with Supervisor(rig.bundle, state=rig.state, **files):
        assert (rig.client.call("app.config"), rig.client.call("app.key")) == ({"a": 1}, "k")


@pytest.mark.parametrize("has_history", [False, True])
def test_a_missing_file_fails_the_start(rig, has_history):
    if has_history:
        serve(rig)
        rig.stop()
    assert rig.launch("--env-file", "nowhere", bundle=has_history).wait(PATIENCE) == 1
    until(lambda: "nowhere cannot be read: No such file" in rig.stderr())


@pytest.fixture(scope="module")
def served(shared_rig):
    serve(shared_rig)
    return shared_rig


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_they_are_read_as_people_save_them(served, encoding, line_end):
    env = f"""\
export A=größe {encoding} # a comment

# a comment
B = "two\\nlines # of text"
C='it"s'
D="first
second"
E='${{C}}'
F=${{C}}${{UNSET:-!}}"""
    overlay = f"[plugins.app.config] # {line_end!r}\nname = 'größe {encoding}'\n"
    for name, text in ((".env", env), ("prod.toml", overlay)):
        (served.folder / name).write_bytes(text.replace("\n", line_end).encode(encoding))
    served.deploy()
    expected = [
        f"größe {encoding}",
        "two\nlines # of text",
        'it"s',
        "first\nsecond",
        "${C}",
        'it"s!',
    ]
    assert served.client.call("app.env", {"names": [*"ABCDEF"]}) == expected
    assert served.client.call("app.config") == {"name": f"größe {encoding}"}


@pytest.mark.parametrize(
    ("name", "text", "line", "words"),
    [
        (".env", 'A=1\n\n\nB="hunter2\nC=1', 4, "quote"),
        (".env", "A=1\nhunter2\n", 2, "NAME=VALUE"),
        (".env", "\nA=a${hunter2}b", 2, "single quotes"),
        (".env", "A: hunter2", 1, "NAME=VALUE"),
        (".env", "A=hunter2\0", 1, "NAME=VALUE"),
        (".env", "A=1\nB=hunter2\udce9", 2, "UTF-8"),
        ("prod.toml", "[plugins.app.env]\nA = hunter2\n", 2, "TOML"),
        ("prod.toml", "[plugins.app.env]\nA = '''hunter2\n\nB = 1", 2, "TOML"),
        ("prod.toml", "[plugins.app.env]\nA = '''a\nb'''\nB = ['hunter2']\nC = ''", 4, "strings"),
        ("prod.toml", "\n[plugins.app]\nreplicas = 'hunter2'", 3, "cpus"),
        ("prod.toml", "[plugins.app]\nmax_memory = 'hunter2'\n", 2, "512MiB"),
        ("prod.toml", "[plugins.app]\n\nconfg.a = 'hunter2'", 3, "Did you mean 'config'"),
        ("prod.toml", "[plugins.app]\npython = 'hunter2'", 2, "cannot set"),
        ("prod.toml", "[plugins.app]\n[settings]\na = 'hunter2'", 2, "only tables"),
        ("prod.toml", "plugins.app = 'hunter2'", 1, "only tables"),
    ],
)
def test_a_malformed_file_is_named_with_its_line_and_no_value(served, name, text, line, words):
    write(served, env="KEY=good")
    served.deploy()
    (served.folder / name).write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(BundleInvalidError, match=f"{name}, line {line}: .*{words}") as caught:
        served.deploy()
    assert "hunter2" not in f"{caught.value} {caught.value.details} {served.client.status()}"
    assert served.client.call("app.key") == "good"


@pytest.mark.parametrize(
    ("make", "words"),
    [(os.mkfifo, "no regular file"), (lambda path: path.write_bytes(bytes(2**18)), "128 KiB")],
)
def test_a_pipe_and_a_huge_file_are_refused(served, make, words):
    write(served)
    (path := served.folder / ".env").unlink()
    make(path)
    with pytest.raises(BundleInvalidError, match=words):
        served.deploy()
    path.unlink()
