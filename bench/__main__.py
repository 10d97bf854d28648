"""python -m bench [SUITE...] [--quick] [--publish]"""

import argparse
import compileall
import importlib
import tempfile
from pathlib import Path

from . import report

SUITES = (
    *("swap", "calls", "replicas", "streams", "canaries", "jobs", "hooks", "sandbox"),
    *("mcp", "fleet", "production", "memory", "scale", "endurance"),
)


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--quick", action="store_true", help="fewer rounds, for a first look")
    parser.add_argument("--publish", action="store_true", help="rewrite docs/benchmark.md")
    options = parser.parse_args()
    for name in set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {name!r}")
    # An installed package has bytecode, and the peers are installed packages.
    for folder in ("genswap", "protocol", "supervisor", "worker"):
        compileall.compile_dir(report.REPO / folder, quiet=1)
    print(report.hardware(), flush=True)
    for name in options.suites or SUITES:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            suite = importlib.import_module(f".{name}", __package__)
            tables = list(suite.run(Path(folder), options.quick))
        print("", *(table.markdown() for table in tables), sep="\n", flush=True)
        if options.publish and tables:
            report.publish(name, tables)


if __name__ == "__main__":
    main()
