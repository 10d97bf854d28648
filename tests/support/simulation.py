"""The supervisor's core with a fake clock and fake workers, and real SQL in memory.

Nothing happens unless a test makes it: each worker message, exit and commit is a step of its own.
Any call of a port can be made to fail, through `World.fails`.
"""

import itertools
import re
import sqlite3
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

from simulated_streams import Handling, Item, Reader

from genswap.protocol import errors, messages, values
from genswap.protocol.bundle.config import Config, PluginConfig
from genswap.protocol.bundle.reader import Bundle, PluginSpec
from genswap.protocol.processes import signs
from genswap.supervisor.core.core import Core
from genswap.supervisor.model.call import Call
from genswap.supervisor.model.events import CallEnded, Events, Report
from genswap.supervisor.model.history import History
from genswap.supervisor.model.items import Items
from genswap.supervisor.model.orders import Order
from genswap.supervisor.model.overlay import Overlay
from genswap.supervisor.model.ports import Ports
from genswap.supervisor.tables import deploy_tables, migrations
from genswap.supervisor.tasks.promises import Promise
from genswap.supervisor.tasks.scopes import Scope
from genswap.supervisor.tasks.timers import Timers

TOOLS = [
    messages.Handler("work", "work", False, False, 300, retries=3),
    messages.Handler("watched", "watched", False, True, 20, 2, 3, retry_on_crash=True),
]
HOOKS = [
    messages.Handler(f"{name}#0", name, True, False, 15)
    for name in ("before_call", "after_call", "settings", "session_start", "session_end")
]
_HOOK_KEYS = {each.key for each in HOOKS}
TICK = messages.Handler("every#tick", "tick", False, False, 100, every=10)
KEEP_WARM = 30


def plugin_spec(revision):
    replicas, threads = re.fullmatch(r"\w+(?:\*(\d+))?(?:/(\d+))?", revision).groups()
    name = revision[0]
    config = PluginConfig(
        threads=int(threads or 2), replicas=int(replicas or 1), exclusive=name == "x"
    )
    return PluginSpec(name, revision, config)


def revisions(bundle):
    return [word for word in bundle.split() if word != "+warm"]


@dataclass(eq=False)
class Copy:
    """A bundle is named by its revisions, such as `a1 b2`. `x` is exclusive, `h` has hooks.

    `a1*3` has three replicas, `a1/1` has one thread in place of two, and `a1*3/1` has both. The
    word `+warm` sets `keep_warm`. A revision with a `t`, such as `a1t`, has the function `TICK`.
    """

    name: str
    folder: str = ""
    changed: tuple = ()
    dropped: tuple = ()

    def __post_init__(self):
        plugins = {word[0]: plugin_spec(word) for word in revisions(self.name)}
        config = Config(retire_after=60, keep_warm=KEEP_WARM if "+warm" in self.name else 0)
        self.bundle = Bundle(self.name, self.name, config, plugins, [], [])

    def come_after(self, other):
        pass  # It has no files that could differ.


@dataclass
class Process:
    said: list = field(default_factory=list)
    runs: dict = field(default_factory=dict)  # Those without a reply, by attempt.
    handling: dict = field(default_factory=dict)  # How far each of those has come.
    halted: set = field(default_factory=set)
    admitted: dict = field(default_factory=dict)
    taken: int = 0
    loaded: bool = False
    ready: bool = False
    killed: bool = False
    is_unusable: bool = False  # No process could be started for it.

    def was_told(self, kind):
        return any(isinstance(message, kind) for message in self.said)


class WatchedCall(Call):
    events: list = []


class World:
    def __init__(self):
        self.now = 0.0
        self.db = sqlite3.connect(":memory:", isolation_level=None)
        migrations.migrate(self.db)
        self.on_run = lambda worker, run: None
        self.on_send = lambda worker, message: None
        self.on_finish = lambda worker, run, reason: None
        self.on_record = lambda record: None
        self.on_call_end = lambda call: None
        self.fails = lambda port: False  # This is asked once for each call of a port.
        self.is_slow = False  # If so, each call of a port waits in `port_calls` for its answer.
        self.stale_seats = set()  # A library has changed under each of these.
        self.folders = {}  # The bundle at each path. Any other path is the name of its bundle.
        self.records = []
        self.serials = itertools.count(1)
        self.ids = map("id{}".format, itertools.count())
        self.is_alive = False
        self.boot()

    def boot(self, bundle=None):
        """Start a supervisor, as after a SIGKILL: only what was committed is left."""
        self.die()
        self.is_alive = True
        self.transactions, self.port_calls = deque(), []
        self.requests = []  # The promise of each answer that a client is owed.
        self.timers = Timers(lambda: self.now, lambda: 1e9 + self.now)
        events = Events(self.timers.wall)
        events.subscribe(Report, self.log)
        events.subscribe(CallEnded, lambda ended: self.on_call_end(ended.call))
        overlay_files = SimpleNamespace(
            paths=["overlay"], read=lambda: self._port_call("overlay", Overlay)
        )
        ports = Ports(self.timers, events, *[self] * 7, overlay_files, lambda: 0, self.ids.__next__)
        self.scope = Scope("supervisor", self.task_failed)
        self.core = Core(ports, self.scope, History(deploy_tables.entries(self.db)))
        self.core.start(bundle, None)

    def die(self):
        """Close the supervisor's tasks now, or the collector would do it at some later moment."""
        self.processes = {}
        if self.is_alive:
            self.is_alive = False
            self.scope.cancel(errors.SupervisorUnavailableError("It has exited."))

    def log(self, report):
        _, event, fields = report.describe()
        self.records.append({"event": event, **fields})
        self.on_record(self.records[-1])

    def logged(self, event):
        return [record for record in self.records if record["event"] == event]

    def task_failed(self, scope, error):
        if not isinstance(error, errors.GenswapError):
            raise error
        self.records.append({"event": "task_failed", "scope": scope, "code": error.code})

    # The ports.

    def launch(self, worker):
        self.processes[worker] = Process(is_unusable=self.fails("launch"))

    def discard_spares(self, launch):
        pass  # The simulation has none.

    def send(self, worker, message):
        if (process := self.processes.get(worker)) is None:
            return
        self.on_send(worker, message)
        process.said.append(message)
        if isinstance(message, messages.Admit):
            process.admitted[message.stamp] = message
        elif isinstance(message, messages.Run):
            self.on_run(worker, message)
            process.runs[message.attempt] = message
            process.handling[message.attempt] = Handling(
                values.unpack(message.restored or values.NIL) or 0, room=(message.room or [1])[0]
            )
            process.taken += 1
        elif isinstance(message, messages.Answer):
            process.handling[message.attempt].answered(message)
        elif isinstance(message, messages.Halt):
            process.halted.add(message.attempt)

    def kill(self, worker):
        if worker in self.processes:
            self.processes[worker].killed = True

    def trace(self, worker):
        return self._port_call("trace", lambda: "stack", is_prompt=True)

    def write(self, transaction):
        self.transactions.append((transaction, True, Promise()))
        return self.transactions[-1][2]

    def read(self, query):
        self.transactions.append((query, False, Promise()))
        return self.transactions[-1][2]

    def identify(self, path):
        return self._port_call("identify", lambda: self.folders.get(path, path))

    def copy(self, order, live, homes, used):
        name = order.generation or self.folders.get(order.source, order.source)
        return self._port_call("copy", lambda: Copy(name))

    def repair(self, copy):
        return self._port_call("repair", lambda: None)

    def interpreter(self, spec, copy, report):
        return self._port_call("interpreter", lambda: None)

    def mend(self, seat):
        return self._port_call("mend", lambda: seat.launch)

    def outdated(self, seats):
        return self._port_call(
            "outdated", lambda: {seat: "a library" for seat in seats if seat in self.stale_seats}
        )

    def submit(self, work):
        return self._port_call("submit", work)

    def record(self, entry, copy):
        return self.write(lambda db: deploy_tables.add(db, entry))

    def _port_call(self, port, work, is_prompt=False):
        promise = Promise()

        def answer():
            if self.fails(port):
                promise.fail(errors.StorageFailedError(f"The port's {port} has failed."))
            else:
                promise.keep(work())

        if self.is_slow and not is_prompt:
            self.port_calls.append(answer)
        else:
            answer()
        return promise

    # What a test can make happen.

    def wait(self, seconds):
        end = self.now + seconds
        while self.timers.due <= end:
            self.now = max(self.now, self.timers.due)
            self.timers.fire()
        self.now = end

    def commit(self, disk_full=False):
        work, writes, promise = self.transactions.popleft()
        if self.fails("write" if writes else "read") or (disk_full and writes):
            promise.fail(errors.StorageFailedError("The disk is full."))
        else:
            promise.keep(work(self.db))

    def step(self, worker):
        """Let a worker take its next step, if it has one. Running a handler is no such step."""
        process = self.processes[worker]
        if process.killed:
            self.exit(worker, -9)
        elif process.is_unusable:
            self.exit(worker, signs.UNUSABLE)
        elif not process.loaded:
            process.loaded = True
            hooks = HOOKS if worker.seat.name == "h" else []
            periodic = [TICK] if "t" in worker.seat.spec.revision else []
            self.core.receive(worker, messages.Loaded(TOOLS + hooks + periodic))
        elif not process.ready and process.was_told(messages.SetUp):
            process.ready = True
            self.core.receive(worker, messages.Ready([]))
        elif run := next((it for it in process.runs.values() if self.must_ask(worker, it)), None):
            self._ask_for_room(worker, run)
        elif process.was_told(messages.Stop):
            self.core.receive(worker, messages.Cleaned())
            self.exit(worker, 0)
        else:
            return False
        return True

    def exit(self, worker, code, untaken=0):
        process = self.processes.pop(worker)
        self.core.reconciler.worker_dying(worker)
        self.core.reconciler.worker_exited(
            worker, code, process.taken - untaken if process.loaded else -1, ""
        )

    def settle(self):
        """Let everything run that needs no time. Hooks return None; tools are left running."""
        while True:
            self.wait(0)
            hooks = [(worker, run) for worker, run in self.running() if run.key in _HOOK_KEYS]
            if self.transactions:
                self.commit()
            elif self.port_calls:
                self.port_calls.pop(0)()
            elif hooks:
                self.finish(*hooks[0])
            elif not any(self.step(worker) for worker in list(self.processes)):
                return

    def pass_time(self, seconds):
        """As `wait`, while workers and ports do their part."""
        for _ in range(10):
            self.settle()
            self.wait(seconds / 10)
        self.settle()

    def running(self):
        return [(w, run) for w, process in self.processes.items() for run in process.runs.values()]

    def run_of(self, call):
        return next(((w, run) for w, run in self.running() if run.call_id == call.id), None)

    def handling(self, worker, run):
        return self.processes[worker].handling[run.attempt]

    def is_halted(self, worker, run):
        return run.attempt in self.processes[worker].halted

    def can_act(self, worker, run):
        """A generator that has no room can do nothing until it gets some, or is told to stop."""
        return self.handling(worker, run).room > 0 or self.is_halted(worker, run)

    def finish(self, worker, run, reason=None, retry_after=None, value=values.NIL):
        self.on_finish(worker, run, reason)
        process = self.processes[worker]
        del process.runs[run.attempt]
        has_yielded = process.handling.pop(run.attempt).yielded
        if reason:
            error = errors.to_wire(errors.PluginError("It failed."))
            ending = messages.Raised(run.attempt, reason, error, retry_after)
        elif has_yielded:
            ending = messages.Exhausted(run.attempt)
        else:
            ending = messages.Returned(run.attempt, value)
        self.core.receive(worker, ending)

    def request(self, worker, run, kind, name="", value=None, number=None):
        handling, number = self.handling(worker, run), number or next(self.serials)
        handling.requests.add(number)
        payload = values.pack(handling.yielded if kind == "checkpoint" else value)
        self.core.receive(worker, messages.Request(run.attempt, number, kind, name, payload))

    def generate(self, worker, run, count=1, asks=True):
        """Yield up to `count` items. Without `asks`, a request for room is left for a `step`."""
        handling = self.handling(worker, run)
        for _ in range(count):
            if not handling.room or self.is_halted(worker, run):
                return
            item = Item(run.call_id, run.number, handling.yielded)
            handling.yielded += 1
            handling.room -= 1
            self.core.receive(worker, messages.Yielded(run.attempt, values.pack(list(item))))
            if asks and self.must_ask(worker, run):
                self._ask_for_room(worker, run)

    def must_ask(self, worker, run):
        return not self.can_act(worker, run) and self.handling(worker, run).room_request is None

    def _ask_for_room(self, worker, run):
        number = self.handling(worker, run).room_request = next(self.serials)
        self.request(worker, run, "room", number=number)

    def pull(self, worker, run, name=""):
        """A handler asks its `ctx.stream` for more. If it has none, it opens one on `name`."""
        handling, number = self.handling(worker, run), next(self.serials)
        if (reader := handling.reader) is None:
            reader = handling.reader = Reader(opening=number, pull=number)
            self.request(worker, run, "stream", name, number=number)
        elif reader.pull is None and not reader.has_ended:
            reader.pull, reader.taken = number, len(reader.items)
            self.request(worker, run, "more", value=reader.opening, number=number)
        return reader

    def leave_stream(self, worker, run):
        handling = self.handling(worker, run)
        reader, handling.reader = handling.reader, None
        for number in dict.fromkeys(filter(None, (reader.pull, reader.opening))):
            self.withdraw(worker, run, number)

    def withdraw(self, worker, run, request):
        """A request that opened a stream is still answered, for whoever else waits for it."""
        handling = self.handling(worker, run)
        self.core.receive(worker, messages.Withdraw(run.attempt, request))
        handling.requests.discard(request)

    def begin(self, request):
        """Make a client's request, as the gateway would."""
        self.requests.append(answer := self.scope.run(request))
        return answer

    def deploy(self, name, **options):
        return self.begin(self.core.deployer.deploy(Order(name, **options)))

    def serve(self, name, **options):
        """Deploy, and let that go as far as it can with no time passing."""
        answer = self.deploy(name, **options)
        self.settle()
        return answer

    def call(self, name, on_end=lambda call: None, session=None, payload=values.NIL, **fields):
        events = []
        call = WatchedCall(
            next(self.ids), name, payload, on_end, events.append, session, events=events, **fields
        )
        self.core.calls.submit(call)
        return call

    def stream(self, name, **fields):
        reader = Reader()
        reader.call = self.call(name, items=Items(reader.give), **fields)
        return reader

    def take(self, reader, count):
        count = min(count, reader.ahead)
        reader.taken += count
        self.core.calls.streams.taken(reader.call, count)

    def promote(self, expect=None):
        return self.begin(self.core.deployer.promoter.promote(expect))

    def discard(self, expect=None):
        return self.begin(self.core.deployer.canary.discard_for_user(expect))

    def job(self, name, session=None):
        return self.begin(self.core.jobs.start(name, values.NIL, session))

    def tasks(self):
        """Each task that has not ended, with its scope."""
        return [(scope, task) for scope in self.scope.walk() for task in scope.tasks()]

    def stored_jobs(self):
        return dict(self.db.execute("SELECT id, state FROM jobs"))
