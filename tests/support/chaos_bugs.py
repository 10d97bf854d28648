"""Bugs to plant in the supervisor, to show that the ledger can fail. Each runs before it starts."""

PLANTED = {
    "mixed-generations": """
from genswap.supervisor.calls.machine import Calls
real = Calls.child
def child(self, *arguments, **options):
    call = real(self, *arguments, **options)
    call.generation = self._routing.live
    return call
Calls.child = child
""",
    "forgotten-decline": """
from genswap.supervisor.tables import job_tables
real = job_tables.end
job_tables.end = lambda *given, **it: it["state"] == "declined" or real(*given, **it)
""",
    "unchecked-results": """
from genswap.supervisor.tables import job_tables
job_tables._is_intact = lambda *note: True
""",
    "unchecked-files": """
from genswap.supervisor.storage.blobs import Blobs
Blobs._verified = lambda self, file, rows: rows.get(file.digest, f"{self._folder}/{file.digest}")
""",
    # An item that comes when a reader's window is all but full is dropped, and not kept for later.
    "dropped-item": """
from genswap.supervisor.model.items import MOST_AHEAD, Items
real = Items.add
def add(self, item):
    if len(self._unread) == MOST_AHEAD - 1:
        self._unread.append(0)
        return True
    return real(self, item)
Items.add = add
""",
    # A stream is retried from its start, although its reader has been given items.
    "retried-stream": """
from genswap.supervisor.model.items import Items
Items.are_seen = False
""",
    # A job's checkpoint is stored without its items, which a restart then goes without.
    "unsaved-items": """
from genswap.supervisor.services.job import Job
real = Job.store_checkpoint
Job.store_checkpoint = lambda self, value, items: real(self, value, None)
""",
    # A held call runs in the live generation's worker, under the stamp of the held one.
    "false-stamp": """
from types import SimpleNamespace
from genswap.supervisor.calls.dispatch import Dispatcher
real_enqueue, real_admit = Dispatcher.enqueue, Dispatcher._admit
def enqueue(self, call, seat, handler):
    seat = self._routing.live.seats[seat.name] if call.root.hold else seat
    real_enqueue(self, call, seat, handler)
def admit(self, worker, generation):
    seats = {worker.seat.name: worker.seat}
    real_admit(self, worker, SimpleNamespace(**{**vars(generation), "seats": seats}))
Dispatcher.enqueue, Dispatcher._admit = enqueue, admit
""",
    # A discarded candidate keeps its share for as long as it drains.
    "lingering-candidate": """
from genswap.supervisor.deploys.canary import Canary
real = Canary.discard
def discard(self, *arguments):
    routing, candidate = self._routing, self.trial and self.trial.candidate
    real(self, *arguments)
    def forget(_):
        if routing.candidate is candidate:
            routing.candidate = None
    if candidate:
        routing.candidate = candidate
        candidate.generation.drained.then(forget)
Canary.discard = discard
""",
    # A start serves whatever BUNDLE holds, even a candidate that nobody promoted.
    "resumed-candidate": """
from genswap.supervisor.core import startup
async def never(*arguments):
    return False
startup._holds_candidate = never
""",
    # A session never stays where its last call ran. Left to the load, it might stay by chance.
    "wandering-session": """
from genswap.supervisor.calls.dispatch import Dispatcher
from genswap.supervisor.model.seat import Seat
real, last = Dispatcher._start, {}
def start(self, call, worker, handler):
    last[worker.seat, call.session] = worker.replica
    real(self, call, worker, handler)
def home_of(self, session):
    others = [it for it in self.replicas if it.serving and it is not last.get((self, session))]
    return others[0] if session and others else None
Dispatcher._start, Seat.home_of = start, home_of
""",
    # A deploy keeps the workers of an unchanged bundle, whatever has changed around it.
    "stale-surroundings": """
from genswap.supervisor.model.overlay import Overlay
from genswap.supervisor.processes.freshness import Freshness
from genswap.supervisor.tasks.promises import kept
Overlay.is_in, Freshness.outdated = lambda *_: True, lambda *_: kept({})
""",
    # Each switch leaves a descriptor open, and a folder in the state folder.
    "leaks": """
import tempfile
from genswap.supervisor.deploys.activation import Activation
real = Activation.switch
def switch(self, generation):
    __import__("os").open(tempfile.mkdtemp(dir="state/generations"), 0)
    real(self, generation)
Activation.switch = switch
""",
}
