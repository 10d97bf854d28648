"""`genswap hold`: keeps a hold for as long as a command runs."""

from __future__ import annotations

import os
import signal
import subprocess

import click

from .._client.blocking import Client
from .options import HOLD_VARIABLE, with_client


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@click.option("--generation", "pinned", metavar="ID", help="Hold this generation, or refuse.")
@with_client
def hold(client: Client, command: tuple[str, ...], as_json: bool) -> int:
    """Run COMMAND as one turn, which stays in one generation.

    Each `genswap call` and `genswap tools` in COMMAND uses that generation, whatever is deployed
    meanwhile. Its ID is in $GENSWAP_GENERATION. The exit code is COMMAND's.
    """
    address = client._address.variables()
    is_in_turn = os.environ.get(HOLD_VARIABLE) and address.items() <= os.environ.items()
    if is_in_turn and client._generation is None:
        return _run(command, {})  # A second hold could be on newer code than the turn around it.
    with client.hold() as turn:
        held = {HOLD_VARIABLE: str(turn._hold), "GENSWAP_GENERATION": turn.generation}
        return _run(command, address | held)


def _run(command: tuple[str, ...], variables: dict[str, str]) -> int:
    """The hold must last as long as the command, so a signal is only passed on."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        child.send_signal(number) if child else early.append(number)

    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGHUP, pass_on)
    signal.signal(signal.SIGINT, lambda *_: None)  # The terminal sends that to the command too.
    try:
        child = subprocess.Popen(command, env=os.environ | variables)
    except OSError as error:
        raise click.UsageError(f"{command[0]} cannot be run: {error.strerror}.") from None
    for number in early:
        child.send_signal(number)
    code = child.wait()
    return code if code >= 0 else 128 - code
