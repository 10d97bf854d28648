from genswap import Context, Plugin

plugin = Plugin()


@plugin.tool
def greet(name: str, ctx: Context) -> str:
    """Say hello."""
    return f"{ctx.config.get('greeting', 'Hello')}, {name}"
