"""What the command prints. Text from plugins is never taken as markup or as terminal codes."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime

import click
import msgspec

from ..protocol import errors, values
from ..protocol.errors import GenswapError
from ..protocol.outcomes import advice
from ..protocol.text import INDENT, printable, printable_json

_QUIET_FOR = 0.3  # A deploy that is faster than this shows no progress.
_STILL_EVERY = 5.0


def say(text: str = "", *, err: bool = False, color: str | None = None) -> None:
    click.secho(printable(text), err=err, fg=color)


def block(text: str, *, err: bool = False) -> None:
    """Lines that are all a plugin's own, such as a traceback."""
    say(INDENT + text.rstrip(), err=err)


def result(text: str) -> None:
    """A tool's result, whose lines stay as they are for the program that reads them."""
    click.echo(printable(text, "\n"))


def line(text: str) -> None:
    """An item of a stream, which must take exactly one line."""
    click.echo(printable(text, "\\n"))


def json(value: object) -> None:
    sys.stdout.buffer.write(printable_json(values.for_json(value)) + b"\n")
    sys.stdout.buffer.flush()


def error(problem: GenswapError, as_json: bool) -> None:
    if as_json:
        json({"error": errors.to_wire(problem)})
        return
    traceback = problem.details.get("traceback")
    if traceback and traceback not in problem.message:
        block(traceback, err=True)
    say(f"{problem.code}: {problem.message}", err=True, color="red")
    if serving := problem.details.get("serving"):
        say(f"Generation {serving} is still serving.", err=True)
    say(advice(problem), err=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        # IDs must stay whole, to be copied. The last column may wrap.
        grid.add_column(heading, no_wrap=heading != headings[-1], overflow="fold")
    for row in rows:
        cells = ["-" if cell is None else printable(str(cell), "\\n") for cell in row]
        grid.add_row(*map(Text, cells))
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(grid)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def readable(value: object) -> str:
    """A text as it is, and any other value as indented JSON."""
    return value if isinstance(value, str) else msgspec.json.format(values.for_json(value)).decode()


def share(part: float) -> str:
    return f"{part * 100:g}%"


def moment(when: datetime | None) -> str:
    return f"{when.astimezone():%Y-%m-%d %H:%M:%S}" if when else "-"


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Shows the steps of something on stderr, once it turns out to be slow."""
    from queue import Empty, SimpleQueue

    steps: SimpleQueue[str | None] = SimpleQueue()
    over = threading.Event()
    began = time.monotonic()

    def show() -> None:
        if over.wait(_QUIET_FOR):
            return
        latest = "reading the bundle"
        while True:
            try:
                step = steps.get(timeout=_STILL_EVERY)
            except Empty:
                step = f"still {latest}" if not latest.startswith("still") else latest
            if step is None:
                return
            latest = step
            say(f"[{time.monotonic() - began:5.1f} s] {step}", err=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield steps.put
    finally:
        over.set()
        steps.put(None)
        thread.join()
