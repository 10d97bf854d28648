from genswap import Context, Plugin

plugin = Plugin()


@plugin.tool(stall_timeout=30)
def build(year: int, ctx: Context) -> str:
    """Build a year's report. As a job, it goes on from the last finished month after a restart."""
    for month in range((ctx.restored or 0) + 1, 13):
        ctx.write_atomic(f"{year}/{month:02}.txt", f"Figures for {year}-{month:02}\n")
        ctx.checkpoint(month)
        ctx.progress(month / 12)
    ctx.ask(f"Publish the report for {year}?")
    return f"published {year}"
