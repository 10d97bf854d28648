"""Which of a plugin's imports may be loaded ahead, as told from its text."""

import time

import pytest

from genswap.protocol.bundle.reader import BundleReader
from genswap.protocol.bundle.tree import Scanner


def imports_of(rig, source):
    rig.file("app.py", f"{source}\nplugin = 1")
    tree = Scanner().scan(str(rig.bundle), time.time_ns())
    bundle = BundleReader().read(tree, lambda path: (rig.bundle / path).read_bytes())
    return bundle.plugins["app"].imports


def test_leading_imports_end_at_the_first_other_statement(rig):
    rig.file("pure.py", '"""Doc."""\nimport second')
    rig.file("busy.py", "from third import thing\nx = 1\nimport fourth")
    imports = imports_of(rig, "import first, pure\nfrom genswap import Plugin\nimport busy, fifth")
    assert imports.leading == ("first", "second", "third", "third:thing")
    assert imports.later == {"busy.py, line 3": ["fourth"], "app.py, line 3": ["fifth"]}


QUIET = [
    "logging.basicConfig(level=logging.INFO, format='%(message)s')",
    "log = logging.getLogger(__name__); log.setLevel(10)",
    "def f(x: other.Kind = 1) -> other.Kind: return other.call(x)",
    "try: import missing\nexcept ImportError: missing = None",
    "from dotenv import load_dotenv as load; load()",
    "os.environ['A'] = os.getenv('B', 'c')",
    "sys.path.insert(0, str(pathlib.Path(__file__).parent))",
    "if os.getenv('DEBUG'): print('debugging')",
    "if typing.TYPE_CHECKING: import unused",
    "if __name__ == '__main__': other.main()",
    "@dataclasses.dataclass\nclass Point:\n x: int\n def f(self): other.call()",
    "with open('settings.json') as file: settings = json.load(file)",
    "def configure(): logging.basicConfig()\nconfigure()",
    "try: import fast; HAS_FAST = True\nexcept ImportError: import plain",
    "@plugin.tool(timeout=1)\ndef tool(): other.call()",
    "helper.quiet(); helper.CONSTANT",
    "from package import quiet; quiet()",
]
LOUD = [
    "other.call()",
    "other.OPTIONS['mode'] = 'fast'",
    "alias = other",
    "class Part(other.Base): pass",
    "json.dumps = print",
    "json.JSONEncoder.default = print",
    "setattr(os.environ, 'a', 1)",
    "sys.modules['library'] = None",
    "import random; random.seed(7)",
    "import logging.config; logging.config.dictConfig({})",
    "open('settings', 'w').write('new')",
    "pathlib.Path('settings').write_text('new')",
    "pathlib.Path('settings').open(mode='a')",
    "if os.getenv('A'): import conditional",
    "def configure(): deeper()\ndef deeper(): other.call()\nconfigure()",
    "def configure():\n import inside\nconfigure()",
    "def configure():\n import socket\n socket.setdefaulttimeout(1)\nconfigure()",
    "steps = []\n@steps.append\ndef migrate(): other.call()\nfor step in steps: step()",
    "try: os.environ['DSN']; import optional\nexcept KeyError: pass",
    "helper.loud()",
    "from package import loud; loud()",
    "from other import *; call()",
]
HEADER = "import dataclasses, json, logging, os, pathlib, sys, typing, other, helper\n"
HELPER = """
import logging, other
CONSTANT = 1
def quiet(): logging.basicConfig()
def loud(): other.call()
"""


@pytest.mark.parametrize("statement", QUIET + LOUD)
def test_only_a_quiet_statement_lets_the_next_import_be_loaded_ahead(rig, statement):
    rig.file("helper.py", HELPER)
    rig.file("package/__init__.py", "from .inner import *")
    rig.file("package/inner.py", HELPER)
    imports = imports_of(rig, f"{HEADER}{statement}\nimport library")
    is_quiet = statement in QUIET
    assert ("library" in imports.every(), bool(imports.barrier)) == (is_quiet, not is_quiet)


def test_the_barrier_is_the_first_loud_statement_that_would_run(rig):
    rig.file("helper.py", "import early\n\nearly.start()")
    imports = imports_of(rig, "import helper\nhelper.anything()\nimport library")
    assert (imports.every(), imports.barrier) == ({"early"}, "helper.py, line 3")


def test_a_package_that_preload_names_counts_as_a_library(rig):
    rig.config('[plugins.app]\npreload = ["lib", "pandas"]')
    rig.file("lib/__init__.py", "import numpy\nnumpy.seterr()")
    imports = imports_of(rig, "x = 1\nfrom lib import part")
    assert (imports.leading, imports.own) == (("pandas",), ("lib",))
    assert imports.later == {"app.py, line 2": ["lib", "lib:part", "lib"]}
