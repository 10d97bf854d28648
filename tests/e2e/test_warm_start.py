"""Libraries are loaded ahead of a swap, and it does not show."""

import os
import signal

import psutil
import pytest
from forked_start import FORKS
from rig import alive, until, version

LIBRARY = """
import os
with open("notes", "a") as file:
    file.write("imported\\n")
LOADED_IN = os.getpid()
WORD = {!r}
"""
USES = """\
import library
from genswap import Plugin
import os
plugin = Plugin()
@plugin.tool
def look(): return {}, library.WORD, library.LOADED_IN == os.getpid()
"""


@pytest.fixture
def start(rig):
    def start(library):
        rig.file("library.py", library, rig.folder / "libs")
        rig.file("app.py", USES.format(0))
        return rig.start(env={"PYTHONPATH": str(rig.folder / "libs")})

    return start


def redeploy(rig, number):
    rig.file("app.py", USES.format(number))
    rig.deploy()
    return rig.client.call("app.look")


@pytest.mark.skipif(not FORKS, reason="needs templates")
def test_a_library_is_imported_once_for_many_swaps(rig, start):
    start(LIBRARY.format("a"))
    assert [redeploy(rig, number) for number in (1, 2, 3)] == [[n, "a", False] for n in (1, 2, 3)]
    assert rig.notes() == ["imported"]


def test_a_library_that_changed_is_never_served_stale(rig, start):
    start(LIBRARY.format("a"))
    until(lambda: rig.titled("spare"))
    rig.file("library.py", LIBRARY.format("b"), rig.folder / "libs")
    assert redeploy(rig, 1)[:2] == [1, "b"]


def test_a_library_that_starts_a_thread_is_loaded_by_its_worker(rig, start):
    thread = "import threading as t\nt.Thread(target=t.Event().wait, daemon=True).start()"
    start(LIBRARY.format("a") + thread)
    assert redeploy(rig, 1) == [1, "a", True]


def test_preload_false_always_gives_a_fresh_interpreter(rig, start):
    rig.config("[plugins.app]\npreload = false")
    start(LIBRARY.format("a"))
    assert redeploy(rig, 1) == [1, "a", True]


def test_random_state_differs_between_workers(rig):
    source = (
        "import random, numpy.random\nfrom genswap import Plugin\nplugin = Plugin()\n"
        "@plugin.tool\ndef draw(): return random.random(), numpy.random.random()"
    )
    rig.file("a.py", source)
    rig.file("b.py", source)
    client = rig.start()
    assert len({*client.call("a.draw"), *client.call("b.draw")}) == 4


def test_killing_templates_and_spares_costs_nothing(rig):
    client = rig.serve(app=version(0))
    for number in (1, 2, 3):
        pid = rig.pid("app")
        for victim in until(lambda: rig.titled("spare")) + rig.titled("template"):
            os.kill(victim, signal.SIGKILL)
            until(lambda victim=victim: not psutil.pid_exists(victim))
        assert (client.call("app.version"), rig.pid("app")) == (number - 1, pid)
        rig.deploy(app=version(number))


@pytest.mark.skipif(not FORKS, reason="needs templates")
def test_plugins_share_a_template_and_an_unused_one_exits(rig):
    rig.serve(a=version(1), b="import csv\n" + version(1))
    # A fork has its template's title for a moment, and each of the two plugins gets one.
    (template,) = until(lambda: len(rig.titled("spare")) == 2 and rig.titled("template"))
    rig.config('[plugins.a]\nenv = { X = "1" }\n[plugins.b]\nenv = { X = "1" }')
    rig.deploy()
    until(lambda: not alive(template))
    until(lambda: len(rig.titled("template")) == 1)
