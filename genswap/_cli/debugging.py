"""`genswap debug`: joins the terminal to the pdb of a worker that waits at a breakpoint."""

from __future__ import annotations

import contextlib
import os
import socket
import sys

import click

from .._client.blocking import Client
from ..protocol import errors, places
from ..protocol.results import Breakpoint
from ..protocol.text import printable
from . import output
from .options import with_client


@click.command()
@click.argument("id", required=False)
@with_client
def debug(client: Client, id: str | None, as_json: bool) -> None:
    """Attach pdb to a plugin that waits at a breakpoint().

    The supervisor must run on this machine, with --debug. Its log and `genswap status` give the ID,
    which is needed only to choose among several. `continue` or Ctrl-D lets the plugin go on.
    """
    if client._address.is_remote:
        raise errors.BadRequestError(
            "A debugger cannot be reached over the network.", "Run this on that machine."
        )
    paused = [each for each in client.status().breakpoints if id in (None, each.id)]
    folder = os.path.dirname(client._address.endpoint().removeprefix("ipc://"))
    for each in paused:
        with socket.socket(socket.AF_UNIX) as connection:
            if connection.connect_ex(f"{folder}/{places.DEBUGGER_PREFIX}{each.id}") == 0:
                output.say(f"{each.plugin} is paused at {each.place}.", err=True)
                if len(paused) > 1:
                    output.say(f"`genswap status` shows all {len(paused)} that wait.", err=True)
                _converse(connection)
                return
    raise _nothing_to_attach_to(id, paused)


def _converse(connection: socket.socket) -> None:
    """The worker sends a null character after each prompt."""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # Importing it gives `input` editing and a history.
    line = ""
    with (
        contextlib.suppress(EOFError, ConnectionError),
        connection.makefile(encoding="utf-8", errors="replace") as said,
    ):
        while character := said.read(1):
            if character == "\0":
                connection.sendall(f"{_ask(line)}\n".encode(errors="replace"))
            elif character == "\n":
                output.result(line)
            line = "" if character in "\0\n" else line + character


def _ask(prompt: str) -> str:
    while True:
        try:
            return input(printable(prompt))
        except KeyboardInterrupt:  # As in pdb, this only clears the line.
            output.say()


def _nothing_to_attach_to(id: str | None, paused: list[Breakpoint]) -> errors.GenswapError:
    if paused:
        return errors.BadRequestError(
            f"Another debugger is attached at {paused[0].place}.", "Use that one, or end it."
        )
    return errors.NotFoundError(
        f"No plugin is paused at the breakpoint {id!r}." if id else "No plugin is paused.",
        "Start the supervisor with `genswap run --debug`, and make a call that reaches "
        "`breakpoint()`. `genswap status` shows those that wait.",
    )
