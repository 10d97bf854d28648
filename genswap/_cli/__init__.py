"""The `genswap` command. A subcommand's module is loaded only when that subcommand runs."""

from __future__ import annotations

import importlib
import sys

import click

from ..protocol import errors
from . import output

_MODULES = {
    "init": "project",
    "demo": "demo",
    "run": "running",
    "deploy": "deploying",
    "promote": "deploying",
    "discard": "deploying",
    "rollback": "deploying",
    "history": "inspecting",
    "status": "inspecting",
    "tools": "inspecting",
    "call": "calling",
    "hold": "holding",
    "jobs": "jobs",
    "logs": "logs",
    "debug": "debugging",
    "doctor": "doctor",
    "build": "project",
    "stop": "deploying",
    "mcp": "mcp",
    "temporal": "temporal",
    "keygen": "keygen",
}
_EXIT_CODES = {"PLUGIN_BUNDLE_STALE": 3, "SUPERVISOR_UNAVAILABLE": 4}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _MODULES:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"No such command {name!r}.{errors.did_you_mean(name, _MODULES)}")
        module = importlib.import_module(f".{_MODULES[name]}", __name__)
        command: click.Command = getattr(module, name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="genswap")
def _genswap() -> None:
    """Run plugins in processes of their own, and swap them with no failed call.

    Start with `genswap init`, or see it work with `genswap demo`.

    Exit codes: 0 done, 1 failed, 2 wrong usage, 3 stale generation, 4 no supervisor.
    """


def main() -> None:
    words = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    as_json = "--json" in words
    try:
        code = _genswap.main(prog_name="genswap", standalone_mode=False)
    except errors.GenswapError as error:
        output.error(error, as_json)
        code = _EXIT_CODES.get(error.code, 1)
    except click.ClickException as error:
        if as_json:
            output.error(errors.BadRequestError(error.format_message(), "See --help."), as_json)
        error.show()
        code = error.exit_code
    except click.Abort:
        if as_json:
            output.error(errors.CallCancelledError("Interrupted."), as_json)
        code = 130
    sys.exit(code if isinstance(code, int) else 0)
