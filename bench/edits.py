"""Everyday edits, each beside the faster of granian and gunicorn, preloaded."""

from statistics import median

from . import swappers
from .report import Table
from .swap import compare
from .workloads import HEAVY, TINY, Workload, heavy, own_modules

_BASIC_CONFIG = "import logging\nlogging.basicConfig(level=logging.INFO)\n"
_GET_LOGGER = "import logging\nlog = logging.getLogger(__name__)\n"
_TRY = "try:\n    import idna\nexcept ImportError:\n    idna = None\n"
_DOTENV = "from dotenv import load_dotenv\nload_dotenv()\n"
_HELPER = {"helper.py": "def double(number):\n    return 2 * number\n"}
_ENV = {"files": {".env": "GREETING=hello\n"}, "settings": 'exclude = ["!.env"]'}

# Each has the speed that it aims at, as a multiple of the peer's.
EDITS = {
    "tiny plugin": (TINY, 3),
    "numpy, httpx and pydantic": (HEAVY, 3),
    "those, and each edit adds a small import": (heavy(adds_imports=True), 1),
    "those, after `basicConfig`": (heavy(_BASIC_CONFIG), 2),
    "those, after `getLogger`": (heavy(_GET_LOGGER), 2),
    "those, after a helper's `def`": (heavy("import helper\n", files=_HELPER), 2),
    "those, after `try: import`": (heavy(_TRY), 2),
    "those, after `load_dotenv()`": (heavy(_DOTENV, "import dotenv\n", **_ENV), 2),
    "100 modules of one's own": (own_modules(), 1),
    'those, with `preload = ["lib"]`': (own_modules(settings='plugins.app.preload = ["lib"]'), 3),
}


def run(folder, quick):
    table = Table(["edit", "genswap ms", "peer ms", "speed", "goal", "met", "failed calls"])
    rounds = 1 if quick else 4

    def add(name, ours, peer, speed, goal, met):
        failed = f"{ours.failed} of {ours.calls:,}"
        met = "yes" if met and not ours.failed else "**no**"
        table.rows.append([name, f"{_ms(ours):.1f}", peer, speed, goal, met, failed])

    for number, (name, (workload, goal)) in enumerate(EDITS.items()):
        place = folder / str(number)
        systems = {
            "genswap": swappers.Genswap(place / "genswap", workload),
            "granian": swappers.Granian(place / "granian", workload, preloaded=True),
            "gunicorn": swappers.Gunicorn(place / "gunicorn", workload, preloaded=True),
        }
        results = compare(systems, rounds, 5)
        ours = results.pop("genswap")
        peer = min(results, key=lambda each: _ms(results[each]))
        speed = _ms(results[peer]) / _ms(ours)
        add(
            name,
            ours,
            f"{_ms(results[peer]):.1f} {peer}",
            f"{speed:.1f}x",
            f"{goal}x",
            speed >= goal,
        )

    systems = {n: swappers.Genswap(folder / f"of-{n}", Workload(plugins=n)) for n in (1, 10)}
    one, ten = compare(systems, rounds, 5).values()
    times = _ms(ten) / _ms(one)
    against = f"{_ms(one):.1f} for one"
    add(
        "ten tiny plugins at once",
        ten,
        against,
        f"{times:.1f} times as long",
        "4 times",
        times <= 4,
    )
    yield table


def _ms(result):
    return median(result.swaps) * 1000
