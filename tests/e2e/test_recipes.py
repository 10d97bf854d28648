"""Each recipe in the manual and in examples/ is followed twice, with an edit between."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from rig import REPO, version
from wheels import USES_SAMPLE, offline_settings

OPERATIONS = REPO / "examples/operations"
# A pod is imitated by a folder, and `kubectl cp` by `cp -r`, which treats an existing folder alike.
KUBECTL = """
kubectl() {
    if [ "$1" = cp ]; then cp -r "$2" "${3#*:}"; else shift 3; "$@"; fi
}
"""
LISTS = "@plugin.tool\ndef files(): return sorted(os.listdir(os.path.dirname(__file__)))"


def shell(rig, script, **env):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return subprocess.check_output(
        ["sh", "-ec", script], cwd=rig.folder, env={**os.environ, "PATH": path, **env}, text=True
    )


def sh_block(page, word):
    blocks = re.findall(r"```sh\n(.*?)```", (REPO / page).read_text(), re.S)
    return next(block for block in blocks if word in block).splitlines()


def test_the_readmes_first_steps(rig):
    _, init, run, call, deploy = sh_block("README.md", "genswap init")
    shell(rig, init)
    assert run.startswith("genswap run plugins ")
    rig.start()
    greeter, before = rig.bundle / "greeter.py", "}, {name}"
    for after in ("}; {name}", "}: {name}"):
        greeter.write_text(greeter.read_text().replace(before, before := after))
        said = shell(rig, f"{deploy}\n{call}", GENSWAP_STATE=str(rig.state))
        assert said.endswith(f"Hello{after[1]} Ada\n")


def test_kubernetes(rig):
    comments = (OPERATIONS / "kubernetes.yaml").read_text().splitlines()
    (recipe,) = [line.lstrip("# ") for line in comments if "kubectl" in line]
    rig.serve(app=version(0))
    rig.file("dropped.txt", "")
    for number, files in ((1, ["app.py", "dropped.txt"]), (2, ["app.py"])):
        rig.plugin("app", version(number, LISTS))
        script = KUBECTL + recipe.replace("/state", str(rig.state))
        shell(rig, script, GENSWAP_STATE=str(rig.state))
        assert (rig.client.call("app.version"), rig.client.call("app.files")) == (number, files)
        (rig.bundle / "dropped.txt").unlink(missing_ok=True)


def test_the_systemd_unit_builds_environments_with_no_home_and_reloads(rig):
    unit = (OPERATIONS / "genswap.service").read_text()
    assert "CacheDirectory=genswap\n" in unit
    for real, imitation in {
        "/opt/genswap": sys.prefix,
        "/srv/plugins": rig.bundle,
        "/var/lib/genswap": rig.state,
        "/var/cache/genswap": rig.folder / "cache",
    }.items():
        unit = unit.replace(real, str(imitation))
    env = {**offline_settings(rig), "HOME": "/dev/null", "XDG_CACHE_HOME": "/dev/null"}
    env["UV_CACHE_DIR"] = "/dev/null/cache"
    env |= dict(re.findall(r"Environment=(\w+)=(.*)", unit))
    rig.plugin("app", USES_SAMPLE)
    rig.config('[plugins.app]\nrequires = ["sample==1"]')
    client = rig.start(env=env)
    for number in (2, 1):
        rig.config(f'[plugins.app]\nrequires = ["sample=={number}"]')
        shell(rig, re.search("ExecReload=(.*)", unit)[1])
        assert client.call("app.which") == number


def test_a_new_docker_image_serves_its_bundle_on_the_old_volume(rig):
    assert 'CMD ["genswap", "run", "/plugins",' in (OPERATIONS / "Dockerfile").read_text()
    for number in (1, 2):
        rig.plugin("app", version(number))
        os.utime(rig.bundle / "app.py", (0, 0))  # Reproducible images have no file times.
        assert rig.start().call("app.version") == number
        rig.stop()


def test_the_remote_deploy_hook(rig):
    keygen, run, deploy = sh_block("docs/operations.md", "genswap keygen")
    shell(rig, f"{keygen}\nmv keys/ci.key_secret .")
    rig.plugin("app", version(0))
    client = rig.start(*shlex.split(run.replace("0.0.0.0:7070", "127.0.0.1:*"))[3:])
    for number in (1, 2):
        rig.plugin("app", version(number))
        shell(rig, deploy.replace("tcp://HOST:7070", rig.logged("listening")["endpoint"]))
        assert client.call("app.version") == number


def test_the_deploy_hook_on_the_raw_wire(rig):
    client = rig.serve(app=version(0))
    for number in (1, 2):
        rig.plugin("app", version(number))
        shell(rig, f"python {shlex.quote(str(REPO))}/examples/deploy_hook.py state plugins")
        assert client.call("app.version") == number


def test_the_backup(rig):
    for number in (1, 2):
        rig.plugin("app", version(number))
        job = rig.start().start("app.version", durable=True)
        job.result()
        rig.stop()
        shell(rig, "mkdir backup; cp -r state/journal.sqlite* state/blobs state/data backup")
        shell(rig, "rm -r state plugins; mv backup state")
        client = rig.start(bundle=False)
        assert client.call("app.version") == client.job(job.id).result() == number
        rig.stop()


@pytest.mark.parametrize(
    ("host", "plugin", "old", "new"),
    [
        ("host.py", "plugins/reports.py", "published", "printed"),
        ("agent/host.py", "agent/plugins/model.py", "model 1", "model 1, edited,"),
    ],
)
def test_an_example_host(rig, host, plugin, old, new):
    ignored = shutil.ignore_patterns("node")
    source = shutil.copytree(REPO / "examples", rig.folder / "examples", ignore=ignored) / plugin
    assert new not in shell(rig, f"python examples/{host}")
    source.write_text(source.read_text().replace(old, new))
    assert new in shell(rig, f"python examples/{host}")
