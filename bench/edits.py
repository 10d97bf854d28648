"""Everyday edits, each beside the faster of granian and gunicorn, preloaded."""

from . import swappers
from .report import Table
from .swap_timing import compare
from .workloads import Workload, heavy, own_modules

_BASIC_CONFIG = "import logging\nlogging.basicConfig(level=logging.INFO)\n"
_GET_LOGGER = "import logging\nlog = logging.getLogger(__name__)\n"
_TRY = "try:\n    import idna\nexcept ImportError:\n    idna = None\n"
_DOTENV = "from dotenv import load_dotenv\nload_dotenv()\n"
_HELPER = {"helper.py": "def double(number):\n    return 2 * number\n"}
_ENV = {"files": {".env": "GREETING=hello\n"}, "settings": 'exclude = ["!.env"]'}

# Each has the speed that it aims at, as a multiple of the peer's.
EDITS = {
    "heavy, and each edit adds a small import": (heavy(adds_imports=True), 1),
    "heavy, after `basicConfig`": (heavy(_BASIC_CONFIG), 2),
    "heavy, after `getLogger`": (heavy(_GET_LOGGER), 2),
    "heavy, after a helper's `def`": (heavy("import helper\n", files=_HELPER), 2),
    "heavy, after `try: import`": (heavy(_TRY), 2),
    "heavy, after `load_dotenv()`": (heavy(_DOTENV, "import dotenv\n", **_ENV), 2),
    "100 modules of one's own": (own_modules(), 1),
    'the same, with `preload = ["lib"]`': (
        own_modules(settings='plugins.app.preload = ["lib"]'),
        3,
    ),
}


def table(folder, quick, tiny, heavy):
    """`tiny` and `heavy` are the results for the tidy edits, by system."""
    found = Table(["edit", "genswap ms", "peer ms", "speed", "goal", "met", "failed calls"])
    rounds = 1 if quick else 4
    found.rows.append(_against_peers("tiny", tiny, 3))
    found.rows.append(_against_peers("heavy", heavy, 3))
    for number, (name, (workload, goal)) in enumerate(EDITS.items()):
        place = folder / str(number)
        systems = {
            "genswap": swappers.Genswap(place / "genswap", workload),
            "granian": swappers.Granian(place / "granian", workload, preloaded=True),
            "gunicorn": swappers.Gunicorn(place / "gunicorn", workload, preloaded=True),
        }
        found.rows.append(_against_peers(name, compare(systems, rounds, 5), goal))

    systems = {n: swappers.Genswap(folder / f"of-{n}", Workload(plugins=n)) for n in (1, 10)}
    one, ten = compare(systems, rounds, 5).values()
    times = ten.ms / one.ms
    figures = (f"{one.ms:.1f} for one plugin", f"{times:.1f} times as long", "4 times")
    found.rows.append(_row("ten tiny plugins at once", ten, figures, times <= 4))
    return found


def _against_peers(name, results, goal):
    ours = results["genswap"]
    peers = ((each.ms, system.partition(",")[0]) for system, each in results.items())
    ms, peer = min(each for each in peers if each[1] in ("granian", "gunicorn"))
    figures = (f"{ms:.1f} {peer}", f"{ms / ours.ms:.2f}x", f"{goal}x")
    return _row(name, ours, figures, ms >= goal * ours.ms)


def _row(name, ours, figures, is_met):
    met = "yes" if is_met and not ours.failed else "**no**"
    return [name, f"{ours.ms:.1f}", *figures, met, f"{ours.failed} of {ours.calls:,}"]
