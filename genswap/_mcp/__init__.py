"""The MCP front: a stdio server that is a client of a supervisor."""
