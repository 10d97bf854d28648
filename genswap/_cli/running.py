"""`genswap run`: makes this process the supervisor. `mcp` shares some of its options."""

from __future__ import annotations

import os

import click

from ..protocol import places


class TakesCommand(click.Command):
    """Hands what follows `--` to the parameter `command`, so BUNDLE can be optional."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        if args[split:] == ["--"]:
            ctx.fail("A command must follow `--`.")
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = args[split + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def _check_patterns(ctx: click.Context, _: object, lines: tuple[str, ...]) -> list[str]:
    if lines:
        from ..protocol.bundle import patterns

        try:
            patterns.verdict(lines)
        except ValueError as error:
            raise click.BadParameter(f"{error}. Write the pattern as in .gitignore.") from None
    return list(lines)


ignore_option = click.option(
    "--ignore",
    multiple=True,
    metavar="PATTERN",
    callback=_check_patterns,
    help="Have --watch ignore these files, as in .gitignore. May be repeated.",
)


@click.command(cls=TakesCommand)
@click.argument("bundle", required=False)
@click.option(
    "--state",
    metavar="DIR",
    envvar="GENSWAP_STATE",
    default=places.DEFAULT_STATE,
    show_default=True,
    help="Where generations, jobs and logs are kept.",
)
@click.option(
    "--builtins", metavar="DIR", help="The host's own plugins, which no deploy can touch."
)
@click.option(
    "--overlay",
    metavar="FILE",
    help="This machine's own settings for plugins, in the form of genswap.toml.",
)
@click.option("--env-file", metavar="FILE", help="Variables for every plugin, such as secrets.")
@click.option("--watch", is_flag=True, help="Deploy BUNDLE whenever its content changes.")
@ignore_option
@click.option("--debug", is_flag=True, help="Have breakpoint() wait for `genswap debug`.")
@click.option(
    "--listen", metavar="tcp://HOST:PORT", help="Also serve remote clients. Needs --keys."
)
@click.option("--keys", metavar="DIR", help="The folder that `genswap keygen` made.")
@click.option("--http", metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz.")
def run(
    bundle: str | None,
    state: str,
    builtins: str | None,
    overlay: str | None,
    env_file: str | None,
    watch: bool,
    ignore: list[str],
    debug: bool,
    listen: str | None,
    keys: str | None,
    http: str | None,
    command: list[str],
) -> int:
    """Serve the plugins in the folder BUNDLE, until stopped.

    Without BUNDLE it serves what was live last, or waits for a deploy. COMMAND is the host: it is
    started once the plugins serve, and its exit stops the supervisor. SIGHUP deploys BUNDLE again.

    Each deploy reads the overlay and the env file again. Neither is ever stored or logged.
    """
    from ..supervisor.options import Options
    from ..supervisor.server import serve

    if watch and bundle is None:
        raise click.UsageError("--watch needs a BUNDLE.")
    if ignore and not watch:
        raise click.UsageError("--ignore needs --watch.")
    if bool(listen) != bool(keys) or not (listen or "tcp://").startswith("tcp://"):
        raise click.UsageError(
            "Give --listen tcp://HOST:PORT and --keys DIR together; see `genswap keygen`."
        )
    options = Options(
        state=state,
        bundle=bundle and os.path.abspath(bundle),
        builtins=builtins and os.path.abspath(builtins),
        overlay=overlay if overlay is None else os.path.abspath(overlay),
        env_file=env_file if env_file is None else os.path.abspath(env_file),
        host=command,
        watch=watch,
        ignore=ignore,
        debug=debug,
        listen=listen,
        keys=keys and os.path.abspath(keys),
        http=http,
    )
    return serve(options)
