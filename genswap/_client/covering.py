"""Adds the lines that workers have run to the coverage of the test run that started them."""

from __future__ import annotations

import contextlib
import os
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import coverage

from ..protocol.processes.births import Measuring


class Covering:
    def __init__(self, running: coverage.Coverage, state: Path, folder: Path) -> None:
        """Workers save into `folder`. All paths are settled now, since a test may call chdir."""
        self._folder = folder
        folder.mkdir(exist_ok=True)
        option: Any = running.get_option
        # The test run itself may well import none of the files that it measures.
        running.set_option(
            "run:disable_warnings", [*{*option("run:disable_warnings"), "no-data-collected"}]
        )
        self._data_file = os.path.abspath(option("run:data_file"))
        self._sources = [os.path.realpath(each) for each in option("run:source") or ()]
        self._include, self._omit = (_patterns(option(f"run:{it}")) for it in ("include", "omit"))
        self.measuring = Measuring(
            package=coverage.__file__,
            copies=str(state.resolve() / "generations"),
            data_file=str(folder / "coverage"),
            branch=option("run:branch"),
            concurrency=[each for each in option("run:concurrency") if each != "multiprocessing"],
        )

    def hand_in(self) -> None:
        """Leave the data where coverage looks for that of subprocesses."""
        ours = coverage.CoverageData(self._data_file, suffix=os.urandom(8).hex())
        for path in self._folder.glob("coverage.*"):
            # A worker may have been killed while it saved.
            with contextlib.suppress(coverage.CoverageException):
                data = coverage.CoverageData(str(path))
                data.read()
                files = list(filter(self._is_wanted, data.measured_files()))
                if files and self.measuring.branch:
                    ours.add_arcs({file: data.arcs(file) or () for file in files})
                elif files:
                    ours.add_lines({file: data.lines(file) or () for file in files})
        ours.write()

    def _is_wanted(self, path: str) -> bool:
        """Whether the test run would have measured the file, had it run there."""
        if self._sources:
            is_included = any(path.startswith(f"{each}/") for each in self._sources)
        else:
            is_included = not self._include or any(fnmatch(path, each) for each in self._include)
        return (
            is_included and os.path.exists(path) and not any(fnmatch(path, it) for it in self._omit)
        )


def _patterns(given: list[str]) -> list[str]:
    return [each if each.startswith("*") else os.path.abspath(each) for each in given]
