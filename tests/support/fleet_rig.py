"""Temporal's real dev server on loopback, and machines: each a supervisor with its bridge."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

from commands import GENSWAP
from fleet_workflows import Agent
from rig import PATIENCE, Rig, until
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client
from temporalio.worker import Worker

from genswap.temporal import call

TEMPORAL = shutil.which("temporal")
# Whoever runs the tests may have settings for a real server, which must not be reached.
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith("TEMPORAL_")} | {
    "TEMPORAL_CONFIG_FILE": os.devnull
}


async def eventually(condition, what=None):
    """As `until`, while the loop goes on. `condition` may be async."""
    deadline = time.monotonic() + PATIENCE
    while True:
        value = condition()
        if value := (await value if asyncio.iscoroutine(value) else value):
            return value
        assert time.monotonic() < deadline, f"never happened: {what or condition}"
        await asyncio.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, folder, *options):
        self._output = Path(folder, "temporal.out")
        self._options = options
        self._port = free_port()
        self.address = f"127.0.0.1:{self._port}"
        self.process = None

    def start(self):
        command = [TEMPORAL, "server", "start-dev", "--headless", "--port", str(self._port)]
        command += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
        with open(self._output, "w") as output:
            self.process = subprocess.Popen(
                [*command, *self._options], stdout=output, stderr=output, env=ENVIRONMENT
            )
        until(self._serves, "Temporal serves")
        return self

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def _serves(self):
        assert self.process.poll() is None, self._output.read_text()
        return "Server: " in self._output.read_text()


class Machine(Rig):
    """Its plugins run in the fleet's folder, so all machines share `note` and `gate`."""

    def __init__(self, fleet, name):
        super().__init__(fleet.folder)
        self.fleet, self.name = fleet, name
        self.state, self._log = self.folder / f"state-{name}", self.folder / f"stderr-{name}"
        self.client = type(self.client)(self.state)
        self.bridge = None

    def start(self, *words, **options):
        return super().start(*words, env={**ENVIRONMENT, "MACHINE": self.name}, **options)

    def bridge_words(self, *more):
        fleet = self.fleet
        return [*GENSWAP, "temporal", "--address", fleet.address, "--queue", fleet.queue, *more]

    def launch_bridge(self, *words, env=None):
        with open(self._log, "ab") as log:
            self.bridge = subprocess.Popen(
                self.bridge_words("--state", self.state, *words),
                env={**ENVIRONMENT, **(env or {})},
                stdin=subprocess.DEVNULL,
                stderr=log,
            )

    def start_bridge(self, *words):
        before = len(self.log("bridge_polling"))
        self.launch_bridge(*words)
        self.logged("bridge_polling", before + 1)

    def polls(self, *generations):
        def has_come():
            states = [it for it in self.log() if it["event"].startswith("bridge_")]
            return states and states[-1].get("generations") == list(generations)

        until(has_come, f"{self.name} polls for {generations}")

    def kill_bridge(self):
        self.bridge.kill()
        self.bridge.wait()

    def stop_bridge(self):
        self.bridge.send_signal(signal.SIGTERM)
        assert self.bridge.wait(PATIENCE) == 0

    def lose(self):
        self.kill_bridge()
        self.kill()

    @property
    def endpoint(self):
        return (self.state / "endpoint").read_text().strip()

    @property
    def generation(self):
        return self.client.status().generation

    def close(self):
        try:
            if self.bridge is not None and self.bridge.poll() is None:
                self.stop_bridge()
        finally:
            if self.bridge is not None:
                self.kill_bridge()
            super().close()
        strange = [line for line in self.stderr().splitlines() if not line.startswith("{")]
        assert not strange, "\n".join(strange)


class Fleet(Rig):
    """As a rig it only holds the bundle and the notes. Its machines have the processes."""

    def __init__(self, folder, address=None):
        super().__init__(folder)
        self.address = address
        self.queue = f"tools-{os.urandom(4).hex()}"
        self.machines = []
        self.temporal = None

    async def connect(self):
        self.temporal = await Client.connect(self.address)
        return self.temporal

    def machine(self):
        self.machines.append(Machine(self, "abcdefgh"[len(self.machines)]))
        return self.machines[-1]

    def add(self, *bridge_words):
        """One more machine, which serves the bundle as it is now."""
        machine = self.machine()
        machine.start()
        machine.start_bridge(*bridge_words)
        return machine

    def named(self, name):
        return next(each for each in self.machines if each.name == name)

    def endpoints(self):
        return [word for each in self.machines for word in ("--endpoint", each.endpoint)]

    def command(self, *words, code=0):
        """Run a subcommand on all machines, and give what it prints as JSON."""
        done = self.cli(*words, *self.endpoints(), "--json", code=code, state=False)
        return json.loads(done.stdout)

    async def call(self, name, args=None, **options):
        return await call(self.temporal, name, args, queue=self.queue, **options)

    def begin(self, name, args=None, **options):
        return asyncio.create_task(self.call(name, args, **options))

    async def noted(self, text, count=1):
        await eventually(lambda: self.notes().count(text) >= count, f"{text!r} is noted")

    async def workflow(self):
        """The handle of the only call that has been made."""

        async def listed():
            query = f"TaskQueue = '{self.queue}'"
            return [each.id async for each in self.temporal.list_workflows(query)]

        [id] = await eventually(listed)
        return self.temporal.get_workflow_handle(id)

    def close(self):
        with contextlib.ExitStack() as stack:
            for machine in self.machines:
                stack.callback(machine.close)


async def activities(handle):
    """What a workflow has scheduled so far: each activity's type and queue."""
    return [
        (scheduled.activity_type.name, scheduled.task_queue.name)
        async for event in handle.fetch_history_events()
        if event.event_type == EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED
        for scheduled in [event.activity_task_scheduled_event_attributes]
    ]


@contextlib.asynccontextmanager
async def agents(fleet, **options):
    """A user's own worker. Gives a function that starts its workflow with these calls."""
    queue = f"{fleet.queue}-agents"

    def start(*calls):
        given = [{"queue": fleet.queue, **each} for each in calls]
        id = os.urandom(8).hex()
        return fleet.temporal.start_workflow(Agent.run, given, id=id, task_queue=queue)

    async with Worker(fleet.temporal, task_queue=queue, workflows=[Agent], **options):
        yield start
