"""Libraries stay warm after any edit, and a plugin cannot tell."""

import os
import signal
import textwrap

import pytest
from forked_start import FORKS
from rig import alive, until

from genswap import DeployFailedError

# Each import adds a line to `notes`, which genswap takes for a log.
LIBRARY = """
import logging, os, sys, warnings
with open("notes", "a") as file: file.write(__name__ + "\\n")
PID, WORD, FOLDER = os.getpid(), os.getenv("WORD"), os.path.basename(os.getcwd())
PATH, LEVEL = sys.path[:], logging.getLogger(__name__).getEffectiveLevel()
"""
PLUGIN = """
import logging, os, sys, warnings
from genswap import Plugin
plugin = Plugin()
@plugin.tool
def look(at: str): return eval(at)
# {}
"""


class App:
    def __init__(self, rig):
        self.rig, self._edits = rig, 0
        self.library("library", LIBRARY)

    def library(self, name, source):
        self.rig.file(f"{name}.py", source, self.rig.folder / "libs")

    def start(self, head):
        self._write(head)
        self.rig.start(env={"PYTHONPATH": str(self.rig.folder / "libs")})
        return self

    def deploy(self, head=None):
        self._write(self._head if head is None else head)
        self.receipt = self.rig.deploy()
        return self

    def look(self, at):
        return self.rig.client.call("app.look", {"at": at})

    def is_warm(self, module="library"):
        return self.look(f"sys.modules[{module!r}].PID != os.getpid()") or not FORKS

    def imports(self, module="library"):
        return self.rig.notes().count(module)

    def _write(self, head):
        self._head, self._edits = head, self._edits + 1
        self.rig.file("app.py", textwrap.dedent(head) + PLUGIN.format(self._edits))


@pytest.fixture
def app(rig):
    return App(rig)


STATEMENTS = {
    "basicConfig": "import logging\nlogging.basicConfig(level=logging.INFO)",
    "getLogger": "import logging\nlog = logging.getLogger(__name__)",
    "a helper's def": "import helper",
    "try": "try: import missing\nexcept ImportError: missing = None",
    "load_dotenv": "import dotenv\ndotenv.load_dotenv()",
    "a variable": "import os\nos.environ['WORD'] = 'set'",
    "sys.path": "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))",
    "a filter": "import warnings\nwarnings.filterwarnings('ignore', 'old', DeprecationWarning)",
    "a model": "from pydantic import BaseModel\nclass Item(BaseModel): name: str",
}


@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_library_that_follows_a_quiet_statement_is_loaded_ahead(rig, app, statement):
    rig.file("helper.py", "def double(number): return 2 * number")
    rig.file(".env", "WORD=from a file")
    rig.config('exclude = ["!.env"]')
    app.start(f"{STATEMENTS[statement]}\nimport library")
    seen = "library.WORD, library.LEVEL, repr(warnings.filters), len(sys.path), logging.root.level"
    cold = app.look(seen)
    for _ in range(3):
        assert (app.deploy().look(seen), app.is_warm()) == (cold, True)
    assert app.imports() == 2 or not FORKS


SETTINGS = {
    "a variable": ("import os\nos.environ['WORD'] = '{}'", "library.WORD"),
    "a default": ("import os\nos.environ.setdefault('WORD', '{}')", "library.WORD"),
    "in a helper": ("import helper\nhelper.set_word('{}')", "library.WORD"),
    "sys.path": ("import sys\nsys.path.insert(0, '{}')", "library.PATH[0]"),
    "the folder": ("import os\nos.chdir('{}')", "library.FOLDER"),
    "a level": ("import logging\nlogging.basicConfig(level={})", "str(library.LEVEL)"),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_library_sees_what_the_plugin_sets_now_and_not_what_it_set_before(rig, app, setting):
    rig.file("helper.py", "import os\ndef set_word(word): os.environ['WORD'] = word")
    for name in ("10", "20"):
        (rig.folder / name).mkdir()
    statement, seen = SETTINGS[setting]
    app.start("import library")
    unset = app.look(seen)
    for value in ("10", "20"):
        head = statement.format(value) + "\nimport library"
        assert app.deploy(head).look(seen) == value
        assert (app.deploy().look(seen), app.is_warm()) == (value, True)
    assert app.deploy("x = 1\nimport library").look(seen) == unset


def test_so_it_does_when_only_the_env_file_changes_and_the_secret_is_shown_nowhere(rig, app):
    rig.config('exclude = ["!.env"]')
    rig.file(".env", "WORD=first-secret")
    app.start("from dotenv import load_dotenv\nload_dotenv()\nimport library").deploy()
    rig.file(".env", "WORD=second-secret")
    rig.deploy()
    assert app.look("library.WORD, os.getenv('WORD')") == ["second-secret"] * 2
    assert app.deploy().is_warm()
    assert "secret" not in rig.stderr()


def test_two_plugins_that_set_different_values_each_have_their_own(rig, app):
    def other(number):
        head = "import os\nos.environ['WORD'] = 'other'\nimport library\n"
        rig.file("other.py", head + PLUGIN.format(number))

    other(0)
    app.start("import os\nos.environ['WORD'] = 'app'\nimport library")
    for number in (1, 2):
        other(number)
        assert (app.deploy().look("library.WORD"), app.is_warm()) == ("app", True)
        assert rig.client.call("other.look", {"at": "library.WORD"}) == "other"


def test_what_a_library_sets_shows_only_once_the_plugin_has_imported_it(app):
    sets = "os.environ['MARK'] = 'library'\nlogging.getLogger('shop').setLevel(5)"
    app.library("library", LIBRARY + sets)
    state = "os.getenv('MARK'), logging.getLogger('shop').level"
    app.start(f"import logging, os\nbefore = {state}\nimport library\nafter = {state}")
    assert app.deploy().look("before, after") == [[None, 0], ["library", 5]]
    assert app.is_warm()


@pytest.mark.parametrize(
    "library",
    [
        "logging.basicConfig(level=5, force=True)",
        "logging.getLogger('shop').info('loaded')",
        "logging.root.handlers[0].addFilter(bool)",
    ],
    ids=["replaces them", "logs", "filters"],
)
def test_a_library_meets_the_handlers_that_the_plugin_has_set_up(rig, app, library):
    app.library("library", LIBRARY + library)
    app.start(
        "import logging\nlogging.basicConfig(level=20, filename='log')\nfrom library import PID"
    )
    seen = "logging.root.level, [repr((it, it.filters)) for it in logging.root.handlers]"
    cold = app.look(seen)
    assert [app.deploy().look(seen) for _ in range(2)] == [cold] * 2
    assert (rig.folder / "log").read_text().count("loaded") == 3 * ("loaded" in library)


def test_a_filter_for_the_plugins_own_warning_stays_in_force(app):
    app.library("library", LIBRARY + "warnings.simplefilter('ignore', BytesWarning)")
    head = "import warnings\nclass Bad(Warning): pass\nwarnings.simplefilter('error', Bad)\n"
    assert app.start(head + "import library").deploy().look("warnings.filters[1][2] is Bad")


def test_a_module_that_an_earlier_name_has_loaded_may_be_imported_after_a_setting(app):
    head = "from pydantic import BaseModel\nimport library, os\nos.environ['WORD'] = '{}'\n"
    head += "from pydantic.fields import FieldInfo"
    assert app.start(head.format(1)).deploy().deploy(head.format(2)).deploy().is_warm()
    assert app.imports() == 1 or not FORKS


def test_a_setting_that_differs_at_each_start_costs_no_template_until_it_is_steady(app):
    head = "import os, uuid\nos.environ['WORD'] = {}\nimport library"
    app.start(head.format("uuid.uuid4().hex")).deploy().deploy().deploy()
    imports = app.imports()
    assert len({app.deploy().look("library.WORD") for _ in range(3)}) == 3
    assert app.imports() == imports + 3
    assert app.deploy(head.format("'steady'")).deploy().deploy().is_warm()


def test_a_standard_name_on_the_plugins_own_path_is_the_plugins(rig, app):
    rig.file("src/statistics.py", "MINE = True")
    head = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/src')\n"
    assert app.start(head + "import statistics").deploy().look("statistics.MINE")


def test_a_module_that_is_now_imported_before_its_user_has_its_effect_at_once(app):
    app.library("config", "import os\nos.environ['WORD'] = 'set'")
    app.library("library", "import config\n" + LIBRARY)
    app.start("x = 1\nimport library").deploy()
    for _ in range(2):
        app.deploy("import config, os\nword = os.getenv('WORD')\nimport library")
        assert app.look("word") == "set"


def test_a_library_sees_a_patch_and_a_loud_statement_never_runs_twice(rig, app):
    app.library("library", LIBRARY + "import json\nPATCHED = json.dumps is str")
    app.start("x = 1\nimport library").deploy()
    app.deploy("import json\njson.dumps = str\nopen('notes', 'a').write('ran\\n')\nimport library")
    assert (app.look("library.PATCHED"), rig.notes().count("ran")) == (True, 1)


def test_a_new_module_on_the_plugins_path_hides_a_library(rig, app):
    rig.file("vendor/readme.txt", "")
    head = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/vendor')\n"
    assert app.start(head + "import library").deploy().is_warm()
    for word in ("one", "two"):
        rig.file("vendor/library.py", f"WORD = {word!r}")
        assert app.deploy().look("library.WORD") == word


@pytest.mark.parametrize("first", ["", "x = 1\n"], ids=["leading", "later"])
def test_an_added_import_does_not_load_the_others_again(app, first):
    for name in ("above", "below", "between"):
        app.library(name, "import os\nPID = os.getpid()")
    app.start(f"{first}import library").deploy()
    imports = app.imports()
    for names in ("library, below", "above, library, below", "above, library, between, below"):
        assert app.deploy(f"{first}import {names}").is_warm()
    assert all(map(app.deploy().is_warm, ("above", "below", "between")))
    assert app.imports() == imports or not FORKS


@pytest.mark.parametrize(
    "early",
    ["import os\nos.environ['WORD'] = 'early'", "import os\nos.getenv = lambda _: 'early'"],
    ids=["a variable", "a patch"],
)
def test_an_added_import_that_could_matter_to_the_next_does_come_first(app, early):
    app.library("early", early)
    app.start("import library").deploy()
    for _ in range(2):
        assert app.deploy("import early, library").look("library.WORD") == "early"
    assert app.deploy("import library, early").look("library.WORD") is None


@pytest.mark.parametrize(
    "statement",
    ["import part", "x = 1\nimport part", "from package import part", "import package.part"],
)
def test_a_library_that_is_no_longer_imported_leaves_no_trace(app, statement):
    marks = "import builtins, os\nbuiltins.MARK = os.environ['MARK'] = 'was here'"
    for name, source in (("part", marks), ("package/part", marks), ("package/__init__", "")):
        app.library(name, source)
    trace = "'MARK' in __builtins__, 'MARK' in os.environ, any('part' in it for it in sys.modules)"
    app.start(f"import library, package\n{statement}").deploy()
    assert app.look(trace) == [True] * 3
    for _ in range(2):
        assert app.deploy("import library, package").look(trace) == [False] * 3


def test_nor_does_one_that_only_a_failed_deploy_imported(app):
    app.library("part", "")
    app.start("import library")
    with pytest.raises(DeployFailedError, match="ZeroDivisionError"):
        app.deploy("import library, part\n1 / 0")
    assert not app.deploy("import library").look("'part' in sys.modules")


def test_a_later_import_that_fails_runs_once_and_is_blamed_on_its_line(app):
    app.library("broken", LIBRARY + "1 / 0")
    app.start("import library")
    with pytest.raises(DeployFailedError, match=r"ZeroDivisionError.*app\.py, line 3") as failure:
        app.deploy("import library\nx = 1\nimport broken")
    assert app.imports("broken") == 1
    assert "genswap/" not in failure.value.details["traceback"].replace(str(app.rig.folder), "")


@pytest.mark.skipif(not FORKS, reason="needs templates")
def test_plugins_that_share_a_template_have_a_spare_each(rig):
    def plugins(number):
        return {f"p{each}": f"NUMBER = {number}" for each in range(4)}

    rig.serve(**plugins(0))
    spares = until(lambda: len(found := rig.titled("spare")) == 4 and found)
    rig.deploy(**plugins(1))
    assert {rig.pid(name) for name in plugins(1)} == set(spares)


def test_helpers_are_new_after_an_edit_and_two_alike_keep_their_own_paths(rig, app):
    for name in ("one", "two"):
        rig.file(f"{name}.py", "def word(): return 'old'")
    app.start("import one, two")
    seen = "[(it.word(), os.path.basename(it.word.__code__.co_filename)) for it in (one, two)]"
    for word in ("old", "new"):
        until(lambda: rig.titled("spare"))
        rig.file("two.py", f"def word(): return {word!r}")
        assert app.deploy().look(seen) == [["old", "one.py"], [word, "two.py"]]


SLOW = "import time\ntime.sleep(0.3)\n"
SLOW_STARTS = {
    "new": ("import slow", "slow (app.py, line 1)", "libraries are new"),
    "after a statement": ("import library\nlibrary.os\nimport slow", "to slow.", "app.py, line 2"),
    "in a function": ("def f(): import slow\nf()", "to slow.", 'preload = ["slow"]'),
    "too early": ("import threaded", "to threaded", "importing threaded starts a thread"),
    "a helper": ("import helper", "to helper.", 'preload = ["helper"]'),
    "itself": (SLOW, "to app.py.", "own code"),
}


@pytest.mark.parametrize("kind", SLOW_STARTS)
def test_a_slow_start_is_explained(rig, app, kind):
    head, module, cause = SLOW_STARTS[kind]
    app.library("slow", SLOW)
    app.library("threaded", SLOW + "import threading\nthreading.Thread(target=int).start()")
    rig.file("helper.py", SLOW)
    (warning,) = app.start("").deploy(head).receipt.warnings
    assert warning.startswith("app took ") and module in warning and cause in warning
    assert warning in rig.logged("deploy_warning").values()


def test_the_warning_tells_of_a_changed_setting_and_of_preload_false(rig, app):
    app.library("slow", SLOW)
    head = "import os\nos.environ['WORD'] = '{}'\nimport slow"
    app.start(head.format("one")).deploy()
    (warning,) = app.deploy(head.format("two")).receipt.warnings
    assert "what the plugin sets before importing slow has changed" in warning
    rig.config("[plugins.app]\npreload = false")
    (warning,) = app.deploy().receipt.warnings
    assert "`preload = false`" in warning


@pytest.mark.parametrize("head", ["import slow", "x = 1\nimport slow"])
def test_a_start_that_finds_its_libraries_ready_has_no_warning(rig, app, head):
    app.library("slow", SLOW)
    app.start(head)
    assert not rig.log("deploy_warning")
    pid = rig.pid("app")
    app.deploy()
    until(lambda: not alive(pid) and rig.titled("spare"))
    assert app.deploy().receipt.warnings == []


OWN = """
import os, pathlib
from . import part
import helper
with open("notes", "a") as file: file.write("lib\\n")
PID, HERE, TEXT = os.getpid(), pathlib.Path(__file__).resolve().parent, os.path.dirname(__file__)
AT_IMPORT = (HERE.parent / "early.txt").read_text()
class Settings:
    root = os.path.dirname(TEXT)
    def __init__(self): self.late = self.root + "/late.txt"
settings = Settings()
def read(path=HERE.parent / "late.txt"): return path.read_text()
def fail(): 1 / 0
"""


@pytest.fixture
def own(rig, app):
    rig.config('[plugins.app]\npreload = ["lib"]')
    files = {"lib/__init__.py": OWN, "lib/part.py": "WORD = 1", "helper.py": "WORD = 1"}
    for name, text in (files | {"early.txt": "1", "late.txt": "1"}).items():
        rig.file(name, text)
    return app


def test_an_own_package_is_loaded_once_for_each_version_of_its_files(rig, own):
    own.start("import lib")
    seen = "lib.part.WORD, lib.helper.WORD, int(lib.AT_IMPORT)"
    edits = {"lib/part.py": "WORD = 2", "helper.py": "WORD = 2", "early.txt": "2"}
    for number, (name, text) in enumerate(edits.items(), 1):
        rig.file(name, text)
        for _ in range(2):
            assert own.deploy().look(seen) == [2] * number + [1] * (3 - number)
        assert own.is_warm("lib")
        assert own.imports("lib") == 1 + number or not FORKS
    rig.client.rollback(rig.client.history()[-1].generation)
    assert own.look(seen) == [1, 1, 1]


def test_the_paths_that_it_keeps_lead_to_the_workers_own_copy(rig, own):
    own.start("import lib")
    paths = "lib.__file__, lib.TEXT, lib.HERE, lib.Settings.root, lib.fail.__code__.co_filename"
    for word in ("2", "3"):
        rig.file("late.txt", word)
        own.deploy()
        assert own.look("lib.read(), open(lib.settings.late).read()") == [word] * 2
        folder = os.path.dirname(own.look("__file__"))
        assert all(f"{each}/".startswith(f"{folder}/") for each in own.look(paths))
        assert own.imports("lib") == 1 or not FORKS


@pytest.mark.parametrize(
    "keeps", ["LATE = (Settings.root + '/late.txt',)", "LATE = {HERE.parent / 'late.txt': 0}"]
)
def test_one_that_keeps_a_path_out_of_reach_is_loaded_by_each_worker(rig, own, keeps):
    rig.file("lib/__init__.py", OWN + keeps)
    own.start("import lib")
    for word in ("2", "3", "4"):
        rig.file("late.txt", word)
        assert own.deploy().look("open(*lib.LATE).read()") == word
    assert "keeps a path" in rig.logged("loaded_cold")["cause"]
    rig.file("lib/__init__.py", OWN)
    assert own.deploy().deploy().is_warm("lib")


def test_more_of_an_own_package_can_be_imported_and_it_sees_what_the_plugin_sets(rig, own):
    rig.file("lib/more.py", LIBRARY)
    rig.file("lib/most.py", LIBRARY)
    head = "import os\nos.environ['WORD'] = '{}'\nfrom lib import more"
    first_copy = os.path.dirname(own.start(head.format("one")).look("__file__"))
    own.deploy()
    until(lambda: not os.path.exists(first_copy))
    for _ in range(2):
        own.deploy(head.format("one") + ", most")
        assert own.look("most.WORD, os.path.dirname(__file__) in most.__file__") == ["one", True]
    assert own.is_warm("lib.most")
    assert own.deploy(head.format("two")).look("more.WORD") == "two"


@pytest.mark.parametrize("first", ["", "import lib\n"])
def test_it_sees_what_the_plugin_has_done_to_a_helper_that_both_import(rig, own, first):
    rig.file("helper.py", "OPTIONS = {}")
    rig.file("lib/late.py", "import helper\nWORD = helper.OPTIONS.get('word')")
    assert own.start(f"{first}x = 1\nimport lib.late").deploy().is_warm("lib")
    for word in ("one", "two"):
        own.deploy(f"{first}import helper\nhelper.OPTIONS['word'] = {word!r}\nimport lib.late")
        assert own.look("lib.late.WORD") == word
    assert "the helper helper" in rig.logged("loaded_cold")["cause"]


def test_its_init_sees_what_the_plugin_sets_before_importing_a_part(rig, own):
    rig.file("lib/__init__.py", LIBRARY)
    own.start("import os\nos.environ['WORD'] = 'set'\nimport lib.part").deploy()
    assert (own.look("lib.WORD"), own.is_warm("lib")) == ("set", True)


def test_one_that_loads_its_parts_on_demand_is_warm_and_fresh(rig, own):
    lazy = "def __getattr__(name):\n from .part import WORD\n return WORD"
    rig.file("lib/__init__.py", LIBRARY + lazy.replace("WORD", "price"))
    for price in (1, 2):
        rig.file("lib/part.py", f"price = {price}")
        (own.start if price == 1 else own.deploy)("from lib import price")
        assert (own.deploy().look("price"), own.is_warm("lib")) == (price, True)


def test_one_that_works_in_its_copy_of_the_bundle_reads_the_new_files(rig, own):
    rig.file("lib/__init__.py", OWN + "os.chdir(Settings.root)")
    own.start("import lib")
    for word in ("2", "3"):
        rig.file("late.txt", word)
        assert own.deploy().look("open('late.txt').read()") == word


def test_a_lingering_template_never_brings_an_old_version_back(rig, own):
    own.library("library/__init__", "def load(): from . import inner")
    own.library("library/inner", "")
    head = "import os, library\nos.environ['WORD'] = '{}'\nimport lib\n"
    own.start(head.format("a")).deploy().deploy(head.format("b")).deploy()
    rig.file("lib/part.py", "WORD = 2")
    pid = own.deploy(head.format("a") + "library.load()").deploy().rig.pid("app")
    os.kill(pid, signal.SIGKILL)
    until(lambda: rig.pid("app") not in (pid, None))
    assert own.look("lib.part.WORD") == 2


def test_it_stays_warm_for_a_plugin_that_names_what_it_uses(rig, own):
    rig.config('[plugins.app]\npreload = ["lib"]\nuses = ["lib/", "helper.py", "*.txt"]')
    own.start("import lib")
    rig.file("late.txt", "2")
    assert (own.deploy().look("lib.read()"), own.is_warm("lib")) == ("2", True)
    rig.file("README.md", "")
    assert rig.deploy().started == []


def test_a_folder_of_modules_and_a_single_helper_can_be_preloaded_too(rig, app):
    rig.config('[plugins.app]\npreload = ["parts", "helper"]')
    rig.file("parts/one.py", LIBRARY)
    rig.file("helper.py", LIBRARY)
    app.start("import helper\nfrom parts import one").deploy().deploy()
    assert app.is_warm("helper") and app.is_warm("parts.one")
    rig.file("parts/one.py", "WORD = 'new'")
    assert app.deploy().look("one.WORD") == "new"
