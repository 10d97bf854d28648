"""Whatever a library does as it is imported, a warm start gives what a cold one would."""

import os
import textwrap

import pytest
from forked_start import FORKS
from rig import alive, until

from genswap import PluginError

USES = """\
import early, library
from genswap import Plugin
import os
plugin = Plugin()
@plugin.tool
def use(): return library.use()
@plugin.tool
def loaded_ahead(): return [each.PID != os.getpid() for each in (early, library)]
# {}
"""


class App:
    def __init__(self, rig, library):
        self._rig = rig
        self._edits = 0
        folder = rig.folder / "libs"
        rig.file("early.py", "import os\nPID = os.getpid()", folder)
        rig.file("library.py", f"import os\nPID = os.getpid()\n{textwrap.dedent(library)}", folder)
        rig.file("app.py", USES.format(0))
        rig.start(env={"PYTHONPATH": str(folder)})

    def use(self):
        return self._rig.client.call("app.use")

    def swap(self):
        """Deploy an edit once a spare is ready, and wait until the old worker is gone."""
        rig, self._edits = self._rig, self._edits + 1
        pid = rig.pid("app")
        until(lambda: rig.titled("spare"))
        rig.file("app.py", USES.format(self._edits))
        rig.deploy()
        until(lambda: not alive(pid))
        return self.use()

    def forked(self):
        """Whether the template has loaded the module before the library, and the library."""
        return self._rig.client.call("app.loaded_ahead") if FORKS else None

    def is_warm(self):
        return self.forked() in ([True, True], None)


READERS = {
    "open": "try: WORD = open('settings').read()\nexcept OSError: WORD = None",
    "a look first": "WORD = open('settings').read() if os.path.isfile('settings') else None",
    "pathlib": "import pathlib\nWORD = (p := pathlib.Path('settings')).exists() and p.read_text()",
    "a listing": "WORD = [open(each).read() for each in os.listdir() if each == 'settings']",
    "dotenv": "import dotenv\nWORD = dotenv.dotenv_values('settings')",
    "Python": """
import importlib.util as util
WORD = None
if os.path.exists("settings.py"):
    spec = util.spec_from_file_location("settings", "settings.py")
    spec.loader.exec_module(module := util.module_from_spec(spec))
    WORD = module.WORD
""",
    "a program": "import subprocess\nWORD = subprocess.getoutput('cat settings 2> /dev/null')",
}


@pytest.mark.parametrize("reader", READERS)
def test_a_new_worker_sees_the_settings_that_are_there_now(rig, reader):
    app = App(rig, READERS[reader] + "\ndef use(): return str(WORD)")
    name = "settings.py" if reader == "Python" else "settings"
    for word in ("one", "two"):
        until(lambda: rig.titled("spare"))
        path = rig.file(name, f"WORD='{word}'", rig.folder)
        assert word in app.swap()
    path.unlink()
    assert "two" not in app.swap()


@pytest.mark.parametrize(
    "reading",
    [
        "os.path.getsize('now/a/word')",
        "len(pathlib.Path('now/a/word').resolve().read_text())",
        "len(open(os.readlink('now') + '/a/word').read())",
        "len(glob.glob('releases/*/a/word'))",
    ],
)
def test_so_it_does_after_a_link_is_turned_and_when_only_a_size_or_a_name_was_used(rig, reading):
    for number in (1, 2, 3):
        (rig.folder / f"releases/{number}/a").mkdir(parents=True)

    def release(number):
        rig.file(f"releases/{number}/a/word", "x" * number, rig.folder)
        (rig.folder / "next").symlink_to(f"releases/{number}")
        (rig.folder / "next").replace(rig.folder / "now")

    release(1)
    app = App(rig, f"import glob, pathlib\nNUMBER = {reading}\ndef use(): return NUMBER")
    for number in (2, 3):
        until(lambda: rig.titled("spare"))
        release(number)
        assert app.swap() == number


def test_a_size_is_noticed_when_the_file_grows_in_place(rig):
    path = rig.file("data", "x", rig.folder)
    app = App(rig, "SIZE = os.stat('data').st_size\ndef use(): return SIZE")
    until(lambda: rig.titled("spare"))
    path.write_text("xx")
    assert app.swap() == 2


def test_a_new_worker_writes_to_the_log_that_has_replaced_a_rotated_one(rig):
    app = App(rig, "log = open('log', 'a', buffering=1)\ndef use(): log.write('line\\n')")
    until(lambda: rig.titled("spare"))
    (rig.folder / "log").rename(rig.folder / "log.1")
    app.swap()
    assert (rig.folder / "log").read_text() == "line\n"


def test_a_library_whose_settings_are_unchanged_stays_warm(rig):
    rig.file("settings", "one", rig.folder)
    app = App(rig, READERS["a look first"] + "\ndef use(): return WORD")
    rig.file("unrelated", "", rig.folder)
    assert (app.swap(), app.swap(), app.is_warm()) == ("one", "one", True)
    assert not rig.log("libraries_changed")


def test_a_library_finds_the_helper_that_it_looks_for(rig):
    library = """
    try: from local_settings import WORD
    except ImportError: WORD = "default"
    def use(): return WORD
    """
    app = App(rig, library)
    assert app.use() == "default"
    for word in ("one", "two", "three"):
        rig.file("local_settings.py", f"WORD = {word!r}")
        assert app.swap() == word


SEEKERS = {
    "on sys.path": ("app.ini", "any(os.path.exists(f'{each}/app.ini') for each in sys.path)"),
    "by its prefix": ("my_part.py", "'my_part' in [it.name for it in pkgutil.iter_modules()]"),
    "in a namespace": ("acme/part.py", "len(list(pkgutil.iter_modules(acme.__path__))) == 2"),
}


@pytest.mark.parametrize("how", SEEKERS)
def test_a_library_that_searches_finds_what_the_bundle_has(rig, how):
    name, search = SEEKERS[how]
    rig.file("libs/acme/core.py", "", rig.folder)
    app = App(rig, f"import acme, pkgutil, sys\nFOUND = {search}\ndef use(): return FOUND")
    assert not app.use()
    rig.file(name, "")
    assert (app.swap(), app.swap()) == (True, True)


def test_a_folder_of_the_bundle_comes_before_a_librarys_of_the_same_name(rig):
    rig.file("libs/acme/part.py", "OWNER = 'library'", rig.folder)
    rig.file("acme/part.py", "OWNER = 'bundle'")
    app = App(rig, "from acme import part\ndef use(): return part.OWNER")
    assert (app.use(), app.swap()) == ("bundle", "bundle")


def test_a_library_that_is_both_outdated_and_too_early_is_loaded_in_the_end(rig):
    library = """
    with open("runs", "a") as file: file.write("another\\n")
    open("runs").close()
    try: from local_settings import WORD
    except ImportError: WORD = "default"
    def use(): return WORD
    """
    app = App(rig, library)
    rig.file("local_settings.py", "WORD = 'mine'")
    assert app.swap() == "mine"


@pytest.mark.parametrize(
    "act",
    [
        "os.system('echo ran >> notes')",
        "(t := threading.Thread(target=lambda: open('notes', 'a').write('ran\\n'))).start()",
    ],
    ids=["a program", "a thread"],
)
def test_what_an_import_sets_going_runs_once_for_each_worker_and_never_in_a_spare(rig, act):
    # A log that appears just after the import counts as rotated, which has it imported anew.
    rig.file("notes", "", rig.folder)
    app = App(rig, f"import threading\n{act}\nuse = list")
    app.swap()
    app.swap()
    until(lambda: rig.titled("spare"))
    rig.stop()
    assert rig.notes() == ["ran"] * 3


GENERATORS = """
import numpy.random, random
free, fixed, later, again = random.Random(), random.Random(7), random.Random(), random.Random(7)
later.seed(7)
again.seed()
seeded = numpy.random.default_rng(7)
def use():
    draws = [each.random() for each in (free, again, random, numpy.random, fixed, later, seeded)]
    return draws[:4], draws[4:]
"""


def test_an_unseeded_generator_differs_in_each_fork_and_a_seeded_one_does_not(rig):
    app = App(rig, GENERATORS)
    free, seeded = zip(app.use(), app.swap(), app.swap(), app.swap(), strict=True)
    assert len({draw for draws in free for draw in draws}) == 16
    assert seeded == ([0.32383276483316237, 0.32383276483316237, 0.625095466604667],) * 4
    assert app.is_warm()


@pytest.mark.parametrize(
    "library",
    [
        "import numpy\nfree = numpy.random.default_rng()\nuse = lambda: free.random()",
        "import uuid\nID = uuid.uuid4().hex\nuse = lambda: ID",
        "import secrets\nKEY = secrets.token_hex()\nuse = lambda: KEY",
        "from random import random\nDRAW = random()\nuse = lambda: DRAW",
        "import random\nDRAW = random.Random().random()\nuse = lambda: DRAW",
        "import numpy\nDRAW = numpy.random.random()\nuse = lambda: DRAW",
        "from uuid import uuid1\nuse = uuid1().__str__",
        "import tempfile\nuse = tempfile.mktemp().__str__",
    ],
    ids=["default_rng", "uuid", "secrets", "random", "Random", "numpy.random", "uuid1", "mktemp"],
)
def test_what_an_import_draws_at_random_differs_in_each_worker(rig, library):
    app = App(rig, library)
    assert len({app.use(), app.swap(), app.swap()}) == 3


@pytest.mark.parametrize(
    ("module", "draw"), [("random", 0.32383276483316237), ("numpy.random", 0.07630828937395717)]
)
def test_a_global_generator_that_a_library_has_seeded_keeps_its_sequence(rig, module, draw):
    app = App(rig, f"import {module}\n{module}.seed(7)\nuse = {module}.random")
    assert [app.use(), app.swap(), app.swap()] == [draw] * 3


FOLDERS = {
    "TemporaryDirectory": "folder = tempfile.TemporaryDirectory(dir='scratch')\nPATH = folder.name",
    "an exit handler": "atexit.register(shutil.rmtree, PATH := tempfile.mkdtemp(dir='scratch'))",
    "mkdir": "os.mkdir(PATH := f'scratch/{PID}')\natexit.register(shutil.rmtree, PATH)",
}


@pytest.mark.parametrize("made_by", FOLDERS)
def test_each_worker_has_a_temporary_folder_of_its_own_and_none_is_left(rig, made_by):
    (rig.folder / "scratch").mkdir()
    use = "def use(): return open(PATH + '/file', 'x').write('text')"
    app = App(rig, f"import atexit, shutil, tempfile\n{FOLDERS[made_by]}\n{use}")
    assert [app.use(), app.swap(), app.swap(), app.swap()] == [4] * 4
    assert app.forked() in ([True, False], None)
    (record,) = rig.log("loaded_cold")
    assert (record["library"], "scratch" in record["cause"]) == ("library", True)
    rig.stop()
    assert os.listdir(rig.folder / "scratch") == []


def test_a_library_that_only_fills_its_cache_is_warm_afterwards(rig):
    library = """
    if not os.path.exists("cache"):
        with open("cache", "w") as file: file.write("filled")
    WORD = open("cache").read()
    def use(): return WORD
    """
    app = App(rig, library)
    until(lambda: app.swap() == "filled" and app.is_warm())


def test_memory_that_a_library_shares_with_its_children_is_not_shared_between_workers(rig):
    library = """
    import mmap
    count = mmap.mmap(-1, 1)
    def use():
        count[0] += 1
        return count[0]
    """
    app = App(rig, library)
    assert [app.use(), app.swap(), app.swap()] == [1, 1, 1]


def test_an_exit_handler_runs_once_in_each_worker(rig):
    library = """
    import atexit
    atexit.register(lambda: open("notes", "a").write(f"{os.getpid()}\\n"))
    use = os.getpid
    """
    app = App(rig, library)
    pids = [app.use(), app.swap(), app.swap()]
    rig.stop()
    assert rig.notes() == list(map(str, pids))


def test_a_library_keeps_the_real_functions_that_were_watched(rig):
    library = """
    import pickle, random
    from os import stat, urandom
    class Files: look = stat
    def use():
        assert stat in os.supports_fd and Files().look(".") and len(urandom(3)) == 3
        assert pickle.loads(pickle.dumps(stat)) == stat
        return [type(os.stat).__name__, random.Random.seed.__module__]
    """
    assert App(rig, library).swap() == ["builtin_function_or_method", "random"]


@pytest.mark.skipif(not FORKS, reason="needs templates")
def test_a_library_that_refuses_to_work_in_a_fork_is_told_of_preload(rig):
    library = """
    def use():
        if PID != os.getpid(): raise RuntimeError("Cannot be used in a forked process")
        return "works"
    """
    app = App(rig, library)
    with pytest.raises(PluginError, match="`preload = false`"):
        app.use()
    rig.config("[plugins.app]\npreload = false")
    assert app.swap() == "works"
