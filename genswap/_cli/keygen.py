"""`genswap keygen`: makes the keys of a supervisor and its remote clients."""

from __future__ import annotations

import os
import re
from pathlib import Path

import click
from zmq.auth.certs import create_certificates, load_certificate

from ..protocol.errors import BadRequestError
from . import output
from .options import as_json


@click.command()
@click.argument("folder", default="keys")
@click.option("--client", metavar="NAME", help="Also make a client's key, and allow it.")
@click.option(
    "--role",
    type=click.Choice(["call", "deploy"]),
    default="call",
    show_default=True,
    help="Whether that client may only call, or also deploy.",
)
@as_json
def keygen(folder: str, client: str | None, role: str, as_json: bool) -> None:
    """Make the keys for `run --listen --keys FOLDER`. No key is ever overwritten."""
    if client is not None and not re.fullmatch(r"\w[\w.@-]*", client):
        raise click.UsageError("--client takes a name of letters, digits, dots and dashes.")
    root = Path(folder)
    made = {"server_key": root / "server.key"}
    os.umask(0o077)
    try:
        for name in ("call", "deploy"):
            (root / name).mkdir(parents=True, exist_ok=True)
        if not (root / "server.key_secret").exists():
            create_certificates(root, "server")
        if client is not None:
            made |= _add_client(root, client, role)
    except (OSError, ValueError, IndexError) as error:
        raise BadRequestError(f"The keys cannot be made: {error}.", "Check the folder.") from None
    if as_json:
        output.json({name: str(path) for name, path in made.items()})
    elif client is None:
        output.say(f"The supervisor's keys are in {root}. Add a client with --client NAME.")
    else:
        output.say(f"{client} may {role}, for as long as {made['public_key']} exists.")
        output.say(f"Move {made['key']} to the client, which uses it as --key.")


def _add_client(root: Path, name: str, role: str) -> dict[str, Path]:
    if name == "server" or any(root.glob(f"**/{name}.key*")):
        raise BadRequestError(f"There is a key named {name} already.", "Choose another name.")
    server, _ = load_certificate(root / "server.key_secret")
    # With the server's public key inside it, one file is all that the client needs.
    public, secret = create_certificates(root, name, metadata={"server": server.decode()})
    return {"public_key": Path(public).rename(root / role / f"{name}.key"), "key": Path(secret)}
