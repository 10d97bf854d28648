"""Environments of a plugin's own, built by the real uv from wheels that the test makes."""

import marshal
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from raw import Raw
from rig import PRELUDE, alive, until, version
from sandboxed import needs_sandbox
from uv import find_uv_bin
from wheels import USES_SAMPLE as USES
from wheels import offline_settings, write_index, write_project, write_wheel

import genswap


@pytest.fixture
def offline(rig):
    return offline_settings(rig)


def uv(*words, env=None):
    subprocess.run(
        [find_uv_bin(), "--quiet", *words], check=True, env={**os.environ, **(env or {})}
    )


def test_two_plugins_pin_different_versions_and_environments_are_reused_and_pruned(rig, offline):
    rig.plugin("a", version(0))
    client, progress = rig.start(env=offline), []
    rig.config('[plugins.a]\nrequires = ["sample==1"]')
    rig.plugin("a", USES)
    rig.plugin("b", '# /// script\n# dependencies = ["genswap", "sample==2"]\n# ///\n' + USES)
    client.deploy(rig.bundle, on_progress=progress.append)
    assert (client.call("a.which"), client.call("b.which")) == (1, 2)
    assert "building the environment of a" in progress and any(
        "sample==2" in each for each in progress
    )

    (rig.bundle / "b.py").unlink()
    progress.clear()
    for number in range(10):
        rig.plugin("a", version(number, USES))
        client.deploy(rig.bundle, on_progress=progress.append)
    assert set(progress) == {"starting a"}
    until(lambda: len(os.listdir(rig.state / "environments")) == 1)
    assert client.call("a.which") == 1


def test_a_failed_install_is_a_failed_deploy_with_the_resolvers_message(rig, offline):
    rig.plugin("a", version(1))
    client = rig.start(env=offline)
    for requirement, said in (("sample==3", "No solution found"), ("--help", "--help")):
        rig.config(f'[plugins.a]\nrequires = ["{requirement}"]')
        with pytest.raises(genswap.DeployFailedError, match=said) as caught:
            rig.deploy()
        assert caught.value.details["phase"] == "environment"
    assert client.call("a.version") == 1


def test_a_build_that_cannot_be_started_does_not_hold_up_the_next(rig, offline):
    rig.plugin("a", version(1))
    client = rig.start(env=offline)
    rig.config('[plugins.a]\nrequires = ["sam\\u0000ple"]')
    with pytest.raises(genswap.DeployFailedError, match="null byte"):
        rig.deploy(a=USES)
    rig.config('[plugins.a]\nrequires = ["sample==1"]')
    rig.deploy()
    assert client.call("a.which") == 1


def test_a_users_environment_is_seen_through_its_link_and_its_upgrades_too(rig, offline):
    python = rig.folder / "venv/bin/python"
    client = rig.serve(a=version(1))
    rig.config(f'[plugins.a]\npython = "{python}"')
    with pytest.raises(genswap.DeployFailedError, match="not an interpreter"):
        rig.deploy(a=USES)
    uv("venv", "--python", sys.executable, rig.folder / "venv", env=offline)
    with pytest.raises(genswap.DeployFailedError) as caught:
        rig.deploy()
    assert f"'sample' for {python}" in caught.value.remedy
    for number in (1, 2):
        uv("pip", "install", "--python", python, f"sample=={number}", env=offline)
        rig.file("a.py", "import sample\n" + PRELUDE + version(number, USES))  # So it is preloaded.
        rig.deploy()
        assert client.call("a.which") == number


def test_a_python_that_is_no_interpreter_is_named_as_the_cause(rig):
    client = rig.serve(a=version(1))
    for content, cause in (
        ("#!/bin/sh", r"`python` names \.\./program, which exited with code 0"),
        ("#!/bin/sh\necho Unknown option; exit 2", r"code 2(?s:.*)Unknown option"),
        ("text", "Exec format error"),
    ):
        rig.file("program", content, rig.folder).chmod(0o755)
        rig.config('[plugins.a]\npython = "../program"')
        with pytest.raises(genswap.DeployFailedError, match=cause) as caught:
            rig.deploy()
        assert caught.value.details["phase"] == "environment"
        assert "`python` in [plugins.a]" in caught.value.remedy
    assert client.call("a.version") == 1


def another_python(minors=(11, 12, 13, 14)):
    places = [*map(Path, os.get_exec_path()), *Path.home().glob(".pyenv/versions/*/bin")]
    for minor in {*minors} - {sys.version_info.minor}:
        for path in (place / f"python3.{minor}" for place in places):
            if path.exists() and not subprocess.run([path, "-V"], capture_output=True).returncode:
                return path, minor
    pytest.skip("needs a second version of Python")


def test_an_environment_of_another_python_version(rig):
    base, minor = another_python()
    python = rig.folder / "venv/bin/python"
    subprocess.run([base, "-m", "venv", "--without-pip", rig.folder / "venv"], check=True)
    client = rig.serve(a=version(1))
    rig.config('[plugins.a]\npython = "../venv"')
    with pytest.raises(genswap.DeployFailedError, match="pip install pyzmq msgpack") as caught:
        rig.deploy(a="@plugin.tool\ndef minor(): return sys.version_info.minor")
    assert caught.value.details["phase"] == "environment"
    uv("pip", "install", "--python", python, "pyzmq", "msgpack", "msgspec", "setproctitle")
    rig.deploy()
    assert client.call("a.minor") == minor


def script(uv_tables="", python=""):
    lines = ["/// script", 'dependencies = ["sample"]', *python.splitlines()]
    lines += [*uv_tables.splitlines(), "///"]
    return "".join(f"# {line}\n" for line in lines) + USES


OWN_INDEX = '[[tool.uv.index]]\nname = "own"\nurl = "{url}"\n'


@pytest.mark.parametrize(
    "tables",
    [
        '[tool.uv.sources]\nsample = {{ path = "{wheel}" }}',
        '[tool.uv.sources]\nsample = {{ path = "../own/sample/{wheel.name}" }}',
        OWN_INDEX,
        OWN_INDEX + 'explicit = true\n[tool.uv.sources]\nsample = {{ index = "own" }}',
        '[tool.uv]\nfind-links = ["../own/sample"]\nconstraint-dependencies = ["sample<1"]',
    ],
    ids=["path", "relative path", "index", "explicit index", "links and a constraint"],
)
def test_tool_uv_is_obeyed_and_shares_no_environment_with_a_plugin_without_it(rig, offline, tables):
    url, wheel = write_index(rig.folder / "own", 0), write_wheel(rig.folder / "own/sample", 0)
    rig.plugin("a", script(tables.format(url=url, wheel=wheel)))
    rig.plugin("b", script())
    client = rig.start(env=offline)
    assert (client.call("a.which"), client.call("b.which")) == (0, 2)


def test_an_index_that_a_plugins_env_chooses_is_not_shared_either(rig, offline):
    url = write_index(rig.folder / "own", 0)
    rig.config(f'[plugins.a]\nenv = {{ UV_INDEX = "{url}" }}')
    rig.plugin("a", script())
    rig.plugin("b", script())
    client = rig.start(env=offline)
    assert (client.call("a.which"), client.call("b.which")) == (0, 2)


def test_a_tool_uv_that_cannot_be_obeyed_fails_the_deploy_by_name(rig, offline):
    rig.plugin("a", version(1))
    client = rig.start(env=offline)
    for source in ('{ path = "absent" }', '{ index = "absent" }', "{ workspace = true }", "7"):
        with pytest.raises(genswap.DeployFailedError, match=r"tool\.uv"):
            rig.deploy(a=script(f"[tool.uv.sources]\nsample = {source}"))
    assert client.call("a.version") == 1


@pytest.mark.parametrize("place", ["in the bundle", "beside the bundle", "in requires"])
def test_an_edit_of_a_local_package_is_built_and_served(rig, offline, place):
    project = rig.bundle / "libs/sample" if place == "in the bundle" else rig.folder / "sample"
    if place == "in requires":
        rig.plugin("a", USES)
        rig.config(f'[plugins.a]\nrequires = ["sample @ {project.as_uri()}"]')
    else:
        path = os.path.relpath(project, rig.bundle)
        rig.plugin("a", script(f'[tool.uv.sources]\nsample = {{ path = "{path}" }}'))
    write_project(rig, project, "old")
    client = rig.start(env=offline)
    assert (client.call("a.which"), rig.deploy().started) == ("old", [])
    write_project(rig, project, "new")
    assert rig.problems() == {"bundle" if place == "in the bundle" else "libraries"}
    assert (rig.deploy().started, client.call("a.which")) == (["a"], "new")
    until(lambda: len(os.listdir(rig.state / "environments")) == 1)
    if place == "in the bundle":
        client.rollback()
        assert client.call("a.which") == "old"
    else:
        rig.stop()
        shutil.rmtree(project)
        assert rig.start(env=offline).call("a.which") == "new"


DAMAGES = {
    "all but lib": "find . -mindepth 1 -maxdepth 1 ! -name lib -exec rm -r {} +",
    "pyvenv.cfg": "rm pyvenv.cfg",
    "lib": "rm -r lib",
    "the package": "rm -r lib/*/site-packages/sample",
    "the package and its record": "rm -r lib/*/site-packages/sample*",
    "one file": "rm lib/*/site-packages/sample/inner.py",
    "some bytes": "echo 'VERSION = 999' | tee lib/*/site-packages/sample/inner.py",
    "a file and its record": "true | tee lib/*/*/sample/inner.py lib/*/*/sample*/RECORD",
}


def damage(rig, kind):
    folder = max((rig.state / "environments").iterdir())
    subprocess.run(DAMAGES[kind], shell=True, check=True, cwd=folder, capture_output=True)


def test_a_damaged_environment_is_built_again_at_a_start(rig, offline):
    rig.plugin("a", script())
    rig.start(env=offline)
    for count, kind in enumerate(DAMAGES, 1):
        rig.stop()
        damage(rig, kind)
        assert rig.start(env=offline).call("a.which") == 2, kind
        rig.logged("environment_rebuilt", count)


def test_an_environment_that_was_copied_or_made_by_0_1_0_is_not_built_again(rig, offline):
    rig.plugin("a", script())
    rig.start(env=offline)
    rig.stop()
    for path in rig.state.glob("environments/*/genswap-complete/*"):
        path.unlink()
    for path in rig.state.glob("environments/*/lib/*/site-packages/*/*.py"):
        os.utime(path, (2**31, 2**31))
    shutil.rmtree(rig.folder / "index")
    assert (rig.start(env=offline).call("a.which"), rig.log("environment_rebuilt")) == (2, [])


@pytest.mark.parametrize("then", ["the same bundle", "an edit", "a crash"])
def test_an_environment_that_is_damaged_in_use_is_built_again(rig, offline, then):
    rig.plugin("a", script())
    client = rig.start(env=offline)
    damage(rig, "some bytes")
    if then == "the same bundle":
        assert rig.problems() == {"libraries"}
        assert rig.deploy().started == ["a"]
    elif then == "an edit":
        rig.deploy(a=script() + version(2))
    else:
        os.kill(rig.pid("a"), signal.SIGKILL)
        rig.logged("worker_restarted")
    assert (client.call("a.which"), rig.problems()) == (2, set())
    rig.logged("environment_rebuilt")


@needs_sandbox
def test_so_is_that_of_a_confined_plugin_at_its_next_edit(rig, offline):
    rig.config("[plugins.a.sandbox]")
    rig.plugin("a", script())
    client = rig.start(env=offline)
    damage(rig, "some bytes")
    rig.deploy(a=script() + version(2))
    assert (client.call("a.which"), client.call("a.version")) == (2, 2)
    rig.logged("environment_rebuilt")


def lazy_script():
    """Its package is first imported by a call."""
    return script().replace("import sample\n", "").replace("return", "import sample; return")


def test_a_rebuild_that_fails_leaves_the_live_environment_alone(rig, offline):
    rig.plugin("a", lazy_script())
    client = rig.start(env=offline)
    damage(rig, "pyvenv.cfg")
    for name in ("index", "cache"):
        shutil.rmtree(rig.folder / name)
    with pytest.raises(genswap.DeployFailedError, match="failed in environment"):
        rig.deploy()
    assert client.call("a.which") == 2


def test_a_worker_loads_no_damaged_file_or_bytecode_that_nobody_had_looked_at(rig, offline):
    rig.plugin("a", script().replace(USES, version(1)))
    client = rig.start(env=offline)
    damage(rig, "some bytes")
    with pytest.raises(genswap.DeployFailedError, match=r"inner\.py is damaged"):
        rig.deploy(a=script())
    rig.deploy()
    assert client.call("a.which") == 2
    rig.stop()
    for path in rig.state.glob("environments/*/lib/*/*/sample/__pycache__/inner.*"):
        forged = marshal.dumps(compile("VERSION = 7", "inner.py", "exec"))
        path.write_bytes(path.read_bytes()[:16] + forged)
    assert rig.start(env=offline).call("a.which") == 2


@pytest.mark.parametrize("kind", ["one file", "a file and its record"])
def test_damage_that_a_call_is_the_first_to_meet_is_mended_by_the_next_deploy(rig, offline, kind):
    rig.plugin("a", lazy_script())
    client = rig.start(env=offline)
    damage(rig, kind)
    for _ in range(2):
        with pytest.raises(genswap.PluginError, match="have its environment rebuilt"):
            client.call("a.which")
    assert (rig.deploy().started, client.call("a.which")) == (["a"], 2)


def test_a_local_package_is_not_built_again_for_its_bundle_or_what_git_ignores(rig, offline):
    project = rig.folder / "project"
    write_project(rig, project, "old")
    rig.bundle = project / "plugins"
    rig.config(f'[plugins.a]\nrequires = ["sample @ {project.as_uri()}"]')
    rig.file(".gitignore", "_version.py", project)
    rig.plugin("a", USES)
    with open(project / "model.bin", "wb") as large:
        large.truncate(600 * 2**20)
    client, progress = rig.start(env=offline), []
    rig.plugin("a", version(1, USES))
    rig.file("_version.py", "", project)
    client.deploy(rig.bundle, on_progress=progress.append)
    assert (progress, rig.problems()) == (["starting a"], set())


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_requirements(rig, offline):
    rig.plugin("a", version(1))
    rig.start(env={**offline, "UV_CACHE_DIR": "/dev/null/cache"})
    with pytest.raises(genswap.DeployFailedError) as caught:
        rig.deploy(a=script())
    assert "UV_CACHE_DIR" in caught.value.remedy


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="genswap's own Python knows this syntax")
def test_a_plugin_and_its_helper_may_use_the_syntax_of_the_python_that_it_requires(rig):
    python, minor = another_python()
    rig.plugin("a", version(0))
    client = rig.start(env={"PATH": f"{python.parent}:{os.environ['PATH']}"})
    rig.file("helper.py", "def first[T](items: list[T]) -> T: return items[0]")
    block = f'# /// script\n# requires-python = "==3.{minor}.*"\n# ///\nimport helper\n'
    tool = "@plugin.tool\ndef first(pair: Pair): return helper.first(pair), sys.version_info.minor"
    rig.deploy(a=f"{block}type Pair = tuple[int, int]\n{tool}")
    assert client.call("a.first", {"pair": [1, 2]}) == [1, minor]
    for name, source in (("a", f"{block}def broken("), ("b", "type Pair = int")):
        with pytest.raises(genswap.DeployFailedError, match=f"{name} failed in import: Syntax"):
            rig.deploy(**{name: source})


SLOW_BACKEND = """
import os, shutil, time
def build_wheel(target, config_settings=None, metadata_directory=None):
    with open("{folder}/notes", "a") as notes:
        notes.write(f"building in {{os.getpid()}}\\n")
    while not os.path.exists("{folder}/go"):
        time.sleep(0.01)
    return os.path.basename(shutil.copy("{folder}/index/sample/sample-1-py3-none-any.whl", target))
"""


@pytest.fixture
def building(rig, offline):
    """A watched supervisor whose deploy is building an environment, until the gate `go` opens."""
    source = rig.folder / "source"
    rig.file("backend.py", SLOW_BACKEND.format(folder=rig.folder), source)
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    rig.file("pyproject.toml", system + '[project]\nname = "sample"\nversion = "1"', source)
    rig.plugin("a", version(0))
    client = rig.start("--watch", env=offline)
    save(rig, "genswap.toml", f'[plugins.a]\nrequires = ["sample @ {source.as_uri()}"]')
    until(rig.notes)
    return client


def save(rig, name, text):
    """In one step, so that the watch never finds half of it."""
    rig.file(".draft", text).replace(rig.bundle / name)


def deploy_provisionally(rig, raw, until_said):
    raw.send("deploy", {"path": str(rig.bundle), "provisional": True}, events=True)
    while raw.receive()[1] != until_said:
        pass


def test_a_save_during_a_build_joins_it_and_goes_live(rig, building):
    save(rig, "a.py", PRELUDE + version(1, USES))
    with Raw(rig.state) as raw:  # This deploy is there to show that the first has given way.
        deploy_provisionally(rig, raw, "building the environment of a")
    save(rig, "a.py", PRELUDE + version(2, USES))
    rig.open("go")
    until(lambda: building.call("a.version") == 2)
    assert (building.call("a.which"), len(rig.notes()), rig.log("deploy_failed")) == (1, 1, [])


def test_a_save_that_needs_another_environment_ends_the_build(rig, building):
    builder = int(rig.notes()[0].split()[-1])
    save(rig, "a.py", PRELUDE + version(1, USES))
    save(rig, "genswap.toml", '[plugins.a]\nrequires = ["sample==2"]')
    until(lambda: building.call("a.version") == 1)
    assert (building.call("a.which"), alive(builder), rig.log("deploy_failed")) == (2, False, [])
