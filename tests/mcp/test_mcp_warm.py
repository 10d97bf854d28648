"""A wrapped Python server starts from a warm fork, and sees just what its real command gives it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from forked_start import FORKS
from mcp_rig import Lines
from rig import PATIENCE, alive, until, version
from uv import find_uv_bin
from wheels import offline_settings, write_wheel

import genswap

pytestmark = pytest.mark.skipif(not FORKS, reason="nothing is forked")
UV = find_uv_bin()
LIBRARY = "import os\nVERSION, PID, SETTING = {}, os.getpid(), os.environ.get('SETTING')\n"
SERVER = """
import importlib.util, json, os, sys
import sample.inner as library
PID = os.getpid()

def main(entry="main"):
    seen = {
        "word": WORD, "entry": entry, "version": library.VERSION, "setting": library.SETTING,
        "executable": sys.executable, "prefix": sys.prefix, "minor": sys.version_info.minor,
        "argv": sys.argv, "path": sys.path, "cwd": os.getcwd(), "env": dict(os.environ),
        "main": sys.modules["__main__"].__file__, "zmq": bool(importlib.util.find_spec("zmq")),
        "warm": library.PID != os.getpid(), "preloaded": PID != os.getpid(), "pid": os.getpid(),
    }
    hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {}}
    results = {
        "initialize": hello,
        "tools/list": {"tools": [{"name": "seen", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": json.dumps(seen)}]},
    }
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            result = results.get(message["method"], {})
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)

def other(): main("other")

WORD = %r
if __name__ == "__main__":
    main()
"""
BACKEND = """
import tomllib, zipfile
from pathlib import Path

def build(target, files):
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    needs = "".join(f"Requires-Dist: {each}\\n" for each in project["dependencies"])
    info = {
        "METADATA": "Metadata-Version: 2.1\\nName: app\\nVersion: 1\\n" + needs,
        "WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n",
        "entry_points.txt": f"[console_scripts]\\nserve = {project['scripts']['serve']}\\n",
    }
    files |= {f"app-1.dist-info/{name}": text for name, text in info.items()}
    files["app-1.dist-info/RECORD"] = "".join(f"{name},,\\n" for name in files)
    with zipfile.ZipFile(f"{target}/app-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return "app-1-py3-none-any.whl"

def build_wheel(target, *_, **__):
    return build(target, {f"app/{it.name}": it.read_text() for it in Path("src/app").glob("*.py")})

def build_editable(target, *_, **__):
    return build(target, {"app.pth": str(Path("src").resolve())})
"""
PYPROJECT = """
[project]
name = "app"
version = "1"
requires-python = ">=3.11"
dependencies = [{needs}]
scripts.serve = "app.server:{entry}"
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""


class Project:
    """The same server is the file `server.py` and the module `app.server`."""

    def __init__(self, rig, folder, env=None):
        self.env = env
        self.rig, self.folder, self.prelude, self.edits = rig, folder, "", 0
        self.write("backend.py", BACKEND)
        self.write("src/app/__init__.py", "import logging\nlog = logging.getLogger(__name__)")
        self.write(".python-version", sys.executable)
        self.declare()
        self.edit()

    def write(self, name, text):
        return self.rig.file(name, text, self.folder)

    def declare(self, needs='"sample==1"', entry="main"):
        self.write("pyproject.toml", PYPROJECT.format(needs=needs, entry=entry))

    def edit(self):
        self.edits += 1
        for name in ("server.py", "src/app/server.py"):
            self.write(name, self.prelude + SERVER % self.edits)
        self.rig.file("saved", str(self.edits), self.rig.folder)

    def uv(self, *words):
        subprocess.run([UV, "--quiet", *words], cwd=self.folder, env=self.env, check=True)

    def serve(self, *command):
        self.command = command
        watched = ["--watch", "saved"]
        return Lines(self.rig, "--start-timeout", str(PATIENCE), *watched, "--", *command)

    def swap(self, front):
        """What the server sees after one more edit."""
        self.edit()
        until(lambda: seen(front)["word"] == self.edits)
        return seen(front)

    def warm(self, front):
        """A template learns from each start, so a change may take it more than one."""
        assert any(self.swap(front)["warm"] for _ in range(3))
        now = seen(front)
        assert not now["preloaded"]
        return now

    def really(self):
        """What the server sees without genswap."""
        call = json.dumps({"id": 1, "method": "tools/call"})
        # Inherited variables would include those that pytest's `readline` sets behind `os.environ`.
        env = self.env or os.environ
        reply = subprocess.check_output(
            self.command, input=call, cwd=self.rig.folder, env=env, text=True
        )
        return json.loads(json.loads(reply)["result"]["content"][0]["text"])


class Deployed(Project):
    """Its command is a plugin of a shared supervisor. The front deploys just such a plugin."""

    def serve(self, *command):
        self.command = command
        self.rig.config(f"[plugins.app]\ncommand = {list(command)}")
        return self.swap()

    def swap(self):
        self.edit()
        self.rig.file("saved", str(self.edits))
        self.rig.deploy()
        now = json.loads(self.rig.client.call("app.seen"))
        assert now["word"] == self.edits and not now["preloaded"]
        return now

    def warm(self):
        views = (self.swap() for _ in range(3))
        now = next((each for each in views if each["warm"]), None)
        assert now is not None
        return now


def seen(front):
    return json.loads(front.call("seen")["content"][0]["text"])


def comparable(view):
    view = {**view, "warm": None, "pid": None}
    view["env"] = {key: it for key, it in view["env"].items() if not key.startswith("GENSWAP_")}
    return json.loads(re.sub(r"/\.tmp\w+", "/TEMPORARY", json.dumps(view)))


def go_offline(rig, monkeypatch):
    for name, value in offline_settings(rig).items():
        monkeypatch.setenv(name, value)
    for number in (1, 2):
        write_wheel(rig.folder / "index/sample", number, LIBRARY.format(number))
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    # Python trusts its bytecode after an edit within the same second, and so would `really`.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("PATH", f"{os.path.dirname(UV)}:{os.environ['PATH']}")


@pytest.fixture
def project(rig, monkeypatch):
    go_offline(rig, monkeypatch)
    return Project(rig, rig.folder)


def script_needing(requirement):
    return f'# /// script\n# dependencies = ["{requirement}"]\n# ///\n'


@pytest.fixture(scope="module")
def deployed(shared_rig):
    """Makes a `Deployed` project in a folder below that of the supervisor."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        go_offline(shared_rig, monkeypatch)
        shared_rig.serve(a=version(1))
        env = dict(os.environ)
    (shared_rig.bundle / "a.py").unlink()
    return lambda name: Deployed(shared_rig, shared_rig.folder / name, env)


@pytest.fixture(scope="module")
def app(deployed):
    project = deployed("app")
    project.uv("sync")
    project.write("settings", "SETTING=set")
    project.write("python", '#!/bin/sh\nSETTING=shim exec app/.venv/bin/python "$@"').chmod(0o755)
    return project


@pytest.mark.parametrize(
    "command",
    [
        "uv run --project app app/server.py --flag 1",
        "uv --directory app run --frozen --env-file=settings python ./server.py",
        "uv run --directory app -m app.server",
        "uv run --directory app serve --frozen",
        "uv run --directory app --with sample==2 serve",
        "app/.venv/bin/serve x",
        "app/python -m app.server",
    ],
)
def test_a_warm_server_sees_what_the_real_command_gives_it(app, command):
    app.serve(*command.split())
    now = app.warm()
    assert comparable(now) == comparable(app.really())
    assert os.path.exists(now["executable"]) and not now["zmq"]
    assert app.swap()["warm"]


def test_a_script_whose_shebang_looks_python_up_is_warm(project, monkeypatch):
    project.uv("sync")
    monkeypatch.setenv("PATH", f"{project.folder}/.venv/bin:{os.environ['PATH']}")
    script = "#!/usr/bin/env python3\nimport app.server\napp.server.main()"
    project.write("by-env", script).chmod(0o755)
    with project.serve("./by-env") as front:
        assert comparable(project.warm(front)) == comparable(project.really())
        assert project.swap(front)["warm"]


def test_a_console_script_that_starts_through_the_shell_is_warm(deployed):
    project = deployed("a folder")
    project.uv("sync")
    script = project.folder / ".venv/bin/serve"
    assert script.read_text().startswith("#!/bin/sh")
    project.serve(str(script))
    assert comparable(project.warm()) == comparable(project.really())


def test_a_script_gets_what_its_metadata_asks_for_now(deployed):
    project = deployed("script")
    project.prelude = script_needing("sample==1")
    project.serve("uv", "run", "--directory", "script", "server.py")
    assert comparable(project.warm()) == comparable(project.really())
    project.prelude = script_needing("sample==2")
    assert project.swap()["version"] == 2
    project.prelude = ""
    seen, real = comparable(project.swap()), comparable(project.really())
    # The run of uv 0.12 that makes an environment says `python`, and later ones say `python3`.
    assert seen.pop("executable").removesuffix("3") == real.pop("executable").removesuffix("3")
    assert seen == real


def test_each_change_of_a_project_is_in_the_very_next_start(project):
    project.write("settings", "SETTING=one")
    with project.serve("uv", "run", "--env-file", "settings", "serve") as front:
        assert project.warm(front)["version"] == 1
        project.declare('"sample==2"', entry="other")
        now = project.swap(front)
        assert (now["version"], now["entry"]) == (2, "other")
        project.warm(front)
        project.write("settings", "SETTING=two")
        assert project.swap(front)["setting"] == "two"
        project.warm(front)
        shutil.rmtree(project.folder / ".venv")
        project.declare('"sample==1"')
        assert project.swap(front)["version"] == 1
        project.write("settings", "PYTHONPATH=extra")
        assert comparable(project.swap(front)) == comparable(project.really())


def test_a_console_script_gets_a_library_that_was_upgraded_meanwhile(deployed):
    project = deployed("upgraded")
    project.uv("sync")
    project.serve("upgraded/.venv/bin/serve")
    project.warm()
    project.uv("pip", "install", "sample==2")
    assert project.swap()["version"] == 2


def test_a_project_that_is_installed_anew_at_each_start_is_never_old(project):
    with project.serve("uv", "run", "--no-editable", "--reinstall-package=app", "serve") as front:
        for _ in range(2):
            assert not project.swap(front)["preloaded"]


def test_a_failure_of_uv_is_the_deploys_error_and_the_old_server_serves_on(project):
    with project.serve("uv", "run", "server.py") as front:
        pid = seen(front)["pid"]
        project.declare('"sample==3"')
        project.edit()
        until(lambda: "sample==3" in front.call("seen")["content"][-1]["text"])
        assert seen(front)["pid"] == pid
        project.declare('"sample==2"')
        assert project.swap(front)["version"] == 2


def test_a_uv_that_hangs_is_ended_at_the_start_timeout(rig):
    uv = rig.file("uv", "#!/bin/sh\necho $$ > pid\necho waiting\nexec sleep 600", rig.folder)
    uv.chmod(0o755)
    rig.serve(a=version(1))
    rig.config(f'start_timeout = 2\n[plugins.app]\ncommand = ["{uv}", "run", "server.py"]')
    with pytest.raises(genswap.DeployFailedError, match=r"waiting\nIt took longer than start_t"):
        rig.deploy()
    until(lambda: not alive(int((rig.folder / "pid").read_text())))


def test_a_restart_after_a_crash_asks_uv_again(project):
    with project.serve("uv", "run", "server.py") as front:
        pid = project.warm(front)["pid"]
        project.declare('"sample==2"')
        os.kill(pid, 9)
        until(lambda: '"version": 2' in str(front.ask("tools/call", name="seen")))


def test_what_is_not_python_is_run_once_and_unchanged(project):
    project.write("launch", '#!/bin/sh\necho "$@" >> launched\nexec python server.py').chmod(0o755)
    with project.serve("uv", "run", "./launch", "x") as front:
        now = seen(front)
        assert (project.folder / "launched").read_text() == "x\n"
        assert comparable(now) == comparable(project.really())


def test_a_temporary_environment_lasts_as_long_as_it_is_used(project):
    project.write("more.txt", "sample==1")
    project.declare(needs="")
    with project.serve("uv", "run", "--with-requirements", "more.txt", "server.py") as front:
        first = project.warm(front)
        project.write("more.txt", "sample==2")
        second = project.swap(front)
        assert second["version"] == 2
        until(lambda: not os.path.exists(first["prefix"]))
        assert os.path.exists(second["prefix"])
    assert not os.path.exists(second["prefix"])


def test_a_library_sees_what_the_server_sets_before_importing_it(project):
    project.uv("sync")
    reads = "import os, pathlib\nos.environ['SETTING'] = pathlib.Path('.env').read_text().strip()\n"
    with project.serve(".venv/bin/python", "server.py") as front:
        assert project.warm(front)["setting"] is None
        project.prelude = reads
        project.write(".env", "one")
        assert project.swap(front)["setting"] == "one"
        assert project.warm(front)["setting"] == "one"
        project.write(".env", "two")
        assert project.swap(front)["setting"] == "two"
        assert project.warm(front)["setting"] == "two"
        # This is not quiet, so no import after it may be loaded ahead.
        project.prelude = "if __name__ == '__main__':\n    exec(open('patch').read())\n"
        project.write("patch", "import os; os.environ['SETTING'] = 'three'")
        for _ in range(2):
            assert project.swap(front)["setting"] == "three"


def test_code_that_a_server_puts_on_the_path_itself_is_not_loaded_ahead(deployed):
    project = deployed("own")
    project.uv("sync")
    project.write("lib/mine.py", "import os\nPID = os.getpid()")
    project.prelude = "import os, sys\nsys.path.append(os.path.abspath('own/lib'))\nimport mine\n"
    project.prelude += "assert mine.PID == os.getpid()\n"
    project.serve("own/.venv/bin/python", "own/server.py")
    for _ in range(3):
        project.swap()


def another_python():
    """Its minor version and its own path. Given a shim, uv makes a new environment at each run."""
    places = [*map(Path, os.get_exec_path()), *Path.home().glob(".pyenv/versions/*/bin")]
    for minor in {11, 12, 13, 14} - {sys.version_info.minor}:
        for python in filter(Path.exists, (place / f"python3.{minor}" for place in places)):
            asked = [python, "-c", "import sys; print(sys.executable, end='')"]
            if path := subprocess.run(asked, capture_output=True, text=True).stdout:
                return minor, path
    pytest.skip("needs a second version of Python")


@pytest.mark.interop
def test_a_project_of_another_python_version_is_warm(project, monkeypatch):
    minor, python = another_python()
    # What a worker needs there comes from the machine's usual index.
    monkeypatch.delenv("UV_CONFIG_FILE")
    monkeypatch.delenv("UV_CACHE_DIR")
    (project.folder / "uv.toml").unlink()
    project.declare(f'"sample @ {next(project.folder.glob("index/sample/sample-1*")).as_uri()}"')
    with project.serve("uv", "run", "server.py") as front:
        project.warm(front)
        project.write(".python-version", python)
        assert project.swap(front)["minor"] == minor
        until(lambda: project.swap(front)["warm"])
        assert comparable(seen(front)) == comparable(project.really())


def test_a_command_of_a_bundle_is_warm_under_uv(rig, project):
    rig.config('[plugins.app]\ncommand = ["uv", "run", "{bundle}/code/server.py"]')
    rig.file("code/server.py", SERVER % 0)
    client = rig.start()
    for word in (1, 2, 3):
        rig.file("code/server.py", SERVER % word)
        rig.deploy()
        now = json.loads(client.call("app.seen"))
        assert now["word"] == word
    assert now["warm"] and now["prefix"] == str(project.folder / ".venv")
