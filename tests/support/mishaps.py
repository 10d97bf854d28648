"""What goes wrong during a chaos run. Each function is one mishap, and says if it took place."""

import contextlib
import os
import signal
import socket
import sqlite3
import time

import psutil
from chaos_callers import kill_under_stream
from rig import until

from genswap import GenswapError


def kill(storm, dice, kind):
    if kind == "supervisor":
        for _ in range(dice.choice([1, 1, 2])):  # The second time, while it is starting.
            storm.kill()
            storm.start()
            time.sleep(dice.uniform(0.1, 0.6))
        return True
    victim = _pick(storm, dice, kind)
    if victim is not None:
        _kill(storm, victim)
    return victim is not None


def kill_replica(storm, dice):
    """A worker that is picked at random is seldom in the middle of a stream, and this one is."""
    victims = []

    def kill_ours(pid):
        victims.extend(each for each in storm.note_family() if each.pid == pid)
        for victim in victims:
            _kill(storm, victim)

    with contextlib.suppress(GenswapError):
        kill_under_stream(storm, storm.rig.client, kill_ours)
    return bool(victims)


def freeze(storm, dice, kind):
    victim = _pick(storm, dice, kind)
    if victim is not None:
        with _frozen(victim):
            time.sleep(dice.uniform(0.02, 0.5))
    return victim is not None


def flip_spare(storm, dice):
    """In the folder that the next deploy will take."""
    supervisor, path = _pick(storm, dice, "supervisor"), storm.rig.state / "generations/.spare/same"
    with _frozen(supervisor):
        time.sleep(0.02)  # By now it has stopped, and the file system's clock has moved on.
        # A write by somebody else during its own is more than it claims to notice.
        is_writing = any(each.path == str(path) for each in supervisor.open_files())
        if is_writing or not path.exists() or not path.stat().st_size:
            return False
        with open(path, "r+b") as file:
            file.write(b"?")
    return True


def flip_stored(storm, dice, flipper):
    """While no supervisor runs. If the next one then refuses to start, the byte is put back."""
    storm.kill()
    flip = flipper(storm)
    if flip is not None:
        flip()
    refusals = storm.rig.stderr().count("STORAGE_FAILED: ")
    started = time.monotonic()
    storm.start()
    if until(storm.has_started_or_exited) == "exited":
        assert storm.rig.stderr().count("STORAGE_FAILED: ") > refusals
        storm.done["refused starts"] += 1
        storm.book.append(("outage", started, time.monotonic(), "stop"))
        flip()
        storm.start()
    return flip is not None


def flood(storm, dice):
    """Start again under a low limit on descriptors, and open more connections than that."""
    storm.kill()
    storm.start(descriptors=256)
    storm.await_start()
    path = str(storm.rig.socket_file())
    with storm.booked("outage", after=["flood"]), contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect_ex(path)
        time.sleep(dice.uniform(0.1, 0.5))
    return True


def fill_disk(storm, dice):
    storm.await_start()
    with storm.booked("shortage"):
        with contextlib.suppress(OSError), open(storm.rig.state / "filler", "wb", 0) as filler:
            while True:
                filler.write(bytes(2**20))
        time.sleep(dice.uniform(0.1, 0.5))
        os.unlink(storm.rig.state / "filler")
    return True


def _kill(storm, victim):
    with storm.booked("killed", victim.pid), contextlib.suppress(psutil.Error):
        victim.kill()


def _pick(storm, dice, kind):
    if kind == "supervisor":
        return psutil.Process(storm.rig.process.pid)
    pids = storm.rig.titled(kind)
    with contextlib.suppress(psutil.Error):
        return psutil.Process(dice.choice(pids)) if pids else None


@contextlib.contextmanager
def _frozen(process):
    with contextlib.suppress(psutil.Error):
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGCONT)


def _cell_flipper(storm, table, column, which):
    """A function that flips a bit in the last byte of the newest such row, and back again."""

    def run(statement, *values):
        with contextlib.closing(sqlite3.connect(storm.rig.state / "journal.sqlite")) as db, db:
            return db.execute(statement, values).fetchone()

    def flip():
        (data,) = run(f"SELECT {column} FROM {table} WHERE rowid = ?", *row)
        run(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", _flipped(data), *row)

    row = run(f"SELECT rowid FROM {table} WHERE {which} ORDER BY rowid DESC")
    return flip if row else None


def _result_flipper(storm):
    storm.book.append(("flipped a result",))
    return _cell_flipper(storm, "job_notes", "value", "name = 'result'")


def _small_flipper(storm):
    return _cell_flipper(storm, "blobs", "data", "CAST(data AS TEXT) LIKE 'version %'")


def _large_flipper(storm):
    path = next((storm.rig.state / "blobs").glob("[0-9a-f]*"), None)
    return path and (lambda: path.write_bytes(_flipped(path.read_bytes())))


def _flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


KILLS = {
    f"{it} kills": (kill, it) for it in ("worker", "template", "spare", "warden", "supervisor")
} | {"replica kills": (kill_replica,)}
OTHERS = {
    **{f"{it} freezes": (freeze, it) for it in ("worker", "template", "spare", "supervisor")},
    "result flips": (flip_stored, _result_flipper),
    "small file flips": (flip_stored, _small_flipper),
    "large file flips": (flip_stored, _large_flipper),
    "spare folder flips": (flip_spare,),
    "floods": (flood,),
    "full disks": (fill_disk,),
}
