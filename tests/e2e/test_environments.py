"""Environments of a plugin's own, built by the real uv from wheels that the test makes."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from raw import Raw
from rig import PRELUDE, alive, until, version
from uv import find_uv_bin

import genswap

USES = "import sample\n@plugin.tool\ndef which(): return sample.VERSION\n"


def write_wheel(folder, number):
    info = f"sample-{number}.dist-info"
    with zipfile.ZipFile(folder / f"sample-{number}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("sample.py", f"VERSION = {number}\n")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: sample\nVersion: {number}\n"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(
            f"{info}/RECORD", f"sample.py,,\n{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n"
        )


@pytest.fixture
def offline(rig):
    for number in (1, 2):
        write_wheel(rig.folder, number)
    rig.file("uv.toml", f'no-index = true\nfind-links = ["{rig.folder}"]', rig.folder)
    return {
        "UV_CONFIG_FILE": str(rig.folder / "uv.toml"),
        "UV_CACHE_DIR": str(rig.folder / "cache"),
    }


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


def another_python():
    places = [*map(Path, os.get_exec_path()), *Path.home().glob(".pyenv/versions/*/bin")]
    for minor in {11, 12, 13, 14} - {sys.version_info.minor}:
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


SLOW_BACKEND = """
import os, shutil, time
def build_wheel(target, config_settings=None, metadata_directory=None):
    with open("{folder}/notes", "a") as notes:
        notes.write(f"building in {{os.getpid()}}\\n")
    while not os.path.exists("{folder}/go"):
        time.sleep(0.01)
    return os.path.basename(shutil.copy("{folder}/sample-1-py3-none-any.whl", target))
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
