"""Items on their way: out of a tool's generator, and into a handler through `ctx.stream`."""
