"""Measures a worker's coverage for a test run, and saves it under the user's own paths."""

from __future__ import annotations

import importlib.util
import re
import sys

from ...protocol.processes.births import Measuring


class LineCounts:
    def __init__(self, measuring: Measuring) -> None:
        """Make this before any thread and any preloading, since coverage sees only what follows.

        The counts stay in memory, so each fork of a template begins with those of its imports.
        """
        if "coverage" not in sys.modules:
            spec = importlib.util.spec_from_file_location("coverage", measuring.package)
            assert spec is not None and spec.loader is not None
            module = sys.modules["coverage"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        import coverage

        self._measuring = measuring
        self._coverage = coverage.Coverage(
            data_file=None,
            config_file=False,
            branch=measuring.branch,
            concurrency=measuring.concurrency or None,
            include=[f"{measuring.copies}/*"],
        )
        self._coverage.set_option("run:disable_warnings", ["no-data-collected"])
        self._coverage.start()

    def save(self, source: str) -> None:
        """A preloaded package may have run in another copy than the worker's, so all are mapped."""
        import coverage

        self._coverage.stop()
        in_copy = re.compile(rf"{re.escape(self._measuring.copies)}/[^/]+")
        saved = coverage.CoverageData(self._measuring.data_file, suffix=True)
        saved.update(self._coverage.get_data(), lambda path: in_copy.sub(lambda _: source, path))
        saved.write()
