"""The front's other transport: Streamable HTTP, for several clients at once."""
