"""A spare: a process that has done all that can be done before its plugin is known."""

from __future__ import annotations

import faulthandler
import mmap
import os
import signal
import traceback
from typing import TYPE_CHECKING

from ...protocol.processes import births, signs
from ..ending import wind_up
from ..importer import Importer
from ..libraries.preloading import Libraries
from ..lifecycle import Worker, set_title
from ..link import Link
from ..observing import breakpoints
from ..observing.line_counts import LineCounts
from ..threads.listening import ListeningPool
from ..threads.real import start_bare_thread, wake_gevent
from .rehearsal import Rehearsal

if TYPE_CHECKING:
    from ..sandbox.link import PairLink


def serve(birth: births.Birth, libraries: Libraries, line_counts: LineCounts | None) -> None:
    set_title("spare")
    black_box_fd = birth.channel
    os.set_inheritable(black_box_fd, False)
    # These two work even while the plugin holds the GIL.
    faulthandler.enable(black_box_fd)
    faulthandler.register(signal.SIGUSR2, black_box_fd)
    wake_gevent()
    link, importer = _connect(birth, libraries)
    pool = ListeningPool(link)
    black_box = mmap.mmap(black_box_fd, signs.RUNS_TAKEN.size)
    worker = Worker(link, pool, black_box, importer)
    breakpoints.take_over(worker)
    rehearsal = Rehearsal(pool, libraries)

    def listen() -> None:
        rehearsal.listen()
        pool.listen(worker.hear)

    start_bare_thread(listen, ())
    rehearsal.perform()
    link.greet()
    libraries.files.report_to(link.send)
    if too_early := libraries.watcher.too_early:
        link.send(too_early)
    rehearsal.release_listener()  # Only now, since two threads on one ZeroMQ socket abort it.
    libraries.costs.prepare()
    pid = os.getpid()
    try:
        worker.serve()
        if line_counts is not None:
            line_counts.save(worker.load.source)
        # The link is still open, so a thread that hangs can be traced.
        wind_up(lambda file: file.startswith(f"{worker.load.folder}/"))
        if os.getpid() == pid:  # A plugin's own fork has no ZeroMQ threads to wait for.
            link.close()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _connect(birth: births.Birth, libraries: Libraries) -> tuple[Link | PairLink, Importer]:
    if not birth.confined:
        link = Link(birth.endpoint, birth.token)
        return link, Importer(libraries, link.send)
    from ..sandbox.link import PairLink  # Other plugins' workers never need these.
    from ..sandbox.narrowing import Narrowing

    fd, *rulesets = birth.confined
    pair = PairLink(fd)
    importer = Importer(libraries, pair.send)
    if rulesets:
        importer.before_import = Narrowing(rulesets[0], birth.narrows_at_load).before_import
    return pair, importer
