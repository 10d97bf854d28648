"""A real supervisor in a temporary folder, driven as a user would."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import commands
import psutil
from commands import GENSWAP

from genswap import Client, SupervisorUnavailableError

REPO = Path(__file__).parents[2]
PATIENCE = 30

# Plugins run in the rig's folder. They tell a test things with `note`, and wait for it with `gate`.
PRELUDE = """\
import asyncio, os, sys, time
from genswap import Abort, AsyncContext, Context, Deny, Plugin
plugin = Plugin()
def note(text):
    with open("notes", "a") as file:
        file.write(f"{text}\\n")
def gate(name, sleep=time.sleep):
    while not os.path.exists(name):
        sleep(0.005)
"""


def until(condition, what=None):
    """Wait for `condition()` to be true, and return it."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < PATIENCE, f"never happened: {what or condition}"
        # Looking takes processor time from what is awaited, so a long wait looks less often.
        time.sleep(min(0.003 + waited / 3, 0.05))
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        until(lambda: _has_halted(pid), "every thread has halted")
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def _has_halted(pid):
    """Linux halts a process thread by thread, and its status is that of the main thread alone."""
    threads = os.listdir(f"/proc/{pid}/task") if sys.platform == "linux" else [pid]
    with contextlib.suppress(psutil.NoSuchProcess):  # A thread may end while we look.
        return all(psutil.Process(int(id)).status() == psutil.STATUS_STOPPED for id in threads)


def can_unshare(*flags):
    unshare = shutil.which("unshare")
    return unshare and not subprocess.run([unshare, *flags, "true"], capture_output=True).returncode


def update_config_map(folder, files):
    """Replace a folder's files in the way that Kubernetes does."""
    data = folder / "..data"
    old = data.resolve() if data.exists() else None
    new = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, text in files.items():
        (new / name).write_text(text)
    (folder / "..data_tmp").symlink_to(new.name)
    (folder / "..data_tmp").replace(data)
    for name in () if old else files:
        (folder / name).symlink_to(f"..data/{name}")
    if old:
        shutil.rmtree(old)


def limited(option):
    """What to put before a command to run it under `ulimit OPTION`."""
    return ["bash", "-c", f'ulimit {option} && exec "$@"', "bash"]


def version(number, extra=""):
    """A plugin whose tool `version` returns `number`."""
    return f"@plugin.tool\ndef version():\n    return {number!r}\n" + textwrap.dedent(extra)


class Rig:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.bundle = self.folder / "plugins"
        self.state = self.folder / "state"
        self.bundle.mkdir(parents=True, exist_ok=True)
        self.client = Client(self.state)
        self.process = None
        self._log = self.folder / "stderr"

    def plugin(self, name, source, folder=None):
        self.file(f"{name}.py", PRELUDE + textwrap.dedent(source), folder)

    def file(self, name, text, folder=None):
        path = Path(folder or self.bundle, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def config(self, text):
        self.file("genswap.toml", text)

    def launch(self, *words, bundle=True, env=None, program=GENSWAP, prefix=()):
        words = ["run", *([self.bundle] if bundle else []), "--state", self.state, *words]
        env = {**os.environ, **(env or {})}
        with open(self._log, "ab") as log:
            self.process = commands.start([*prefix, *program, *words], self.folder, env, log, log)
        return self.process

    def start(self, *words, **options):
        self.launch(*words, **options)
        until(self._serves, "the supervisor serves")
        return self.client

    def serve(self, **plugins):
        for name, source in plugins.items():
            self.plugin(name, source)
        return self.start()

    def deploy(self, **plugins):
        for name, source in plugins.items():
            self.plugin(name, source)
        return self.client.deploy(self.bundle)

    def stop(self, reason="shutdown"):
        self.client.stop(reason)
        assert self.process.wait(PATIENCE) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def cli(self, *words, code=0, state=True, **options):
        address = ["--state", self.state] if state else []
        done = self._run([words[0], *address, *words[1:]], **options)
        assert done.returncode == code, done
        assert "genswap/_cli" not in done.stderr, done.stderr
        return done

    def begin(self, *words, **options):
        """Start a command, and do not wait for it."""
        command = [*GENSWAP, words[0], "--state", self.state, *words[1:]]
        return subprocess.Popen(command, cwd=self.folder, text=True, **options)

    def json(self, *words, **options):
        return json.loads(self.cli(*words, "--json", **options).stdout)

    def findings(self):
        """What `doctor` finds wrong. Its exit code must agree."""
        done = self._run(["doctor", "--json", "--state", self.state])
        found = [each for each in json.loads(done.stdout)["checks"] if not each["ok"]]
        assert done.returncode == bool(found) and all(each["remedy"] for each in found), done
        return found

    def problems(self):
        return {each["check"] for each in self.findings()}

    def titled(self, title):
        """The processes that are a `template`, a `spare`, a `worker` or the `warden`."""
        found = []
        for pid in self.family():
            with contextlib.suppress(psutil.Error):
                sign = "warden.py" if title == "warden" else f"genswap: {title}"
                if sign in " ".join(psutil.Process(pid).cmdline()):
                    found.append(pid)
        return found

    def socket_file(self):
        """Where clients connect. The supervisor's other sockets are beside it."""
        return Path((self.state / "endpoint").read_text().removeprefix("ipc://"))

    def pid(self, plugin):
        return self.client.status().plugins[plugin].pid

    def family(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]

    def notes(self):
        path = self.folder / "notes"
        return path.read_text().splitlines() if path.exists() else []

    def noted(self, text, count=1):
        until(lambda: self.notes().count(text) >= count, f"{text!r} is noted")

    def open(self, gate):
        (self.folder / gate).touch()

    def log(self, event=None):
        lines = self._log.read_text().splitlines(keepends=True) if self._log.exists() else []
        records = [json.loads(line) for line in lines if line[0] == "{" and line[-1] == "\n"]
        return [record for record in records if event in (None, record["event"])]

    def logged(self, event, count=1):
        until(lambda: len(self.log(event)) >= count, f"{event} is logged")
        return self.log(event)[count - 1]

    def stderr(self):
        return self._log.read_text()

    def close(self):
        """Every test also checks that the stop is clean."""
        self.client.close()
        if self.process is not None and self.process.poll() is None:
            family = self.family()
            self.process.send_signal(signal.SIGTERM)
            try:
                self.process.wait(PATIENCE)
            finally:
                self.process.kill()
            until(lambda: not any(map(alive, family)), "no process is left")
        assert not self.log("internal_error"), self.log("internal_error")[0]["traceback"]

    def _run(self, words, **options):
        command = [*GENSWAP, *words]
        if not options:
            return commands.run(command, self.folder, timeout=100)
        options = options if "input" in options else {"stdin": subprocess.DEVNULL, **options}
        return subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, timeout=100, **options
        )

    def _serves(self):
        assert self.process.poll() is None, self.stderr()
        with contextlib.suppress(SupervisorUnavailableError):
            return self.client.status().generation
