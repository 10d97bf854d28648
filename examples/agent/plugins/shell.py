"""Stands in for a shell: it only writes down what it was told to run."""

from genswap import Context, Plugin

plugin = Plugin()


@plugin.tool
def run(command: str, ctx: Context) -> None:
    with open(ctx.data_dir / "commands", "a") as file:
        print(command, file=file)
