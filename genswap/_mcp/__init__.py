"""The MCP front: an MCP server, on stdio or over HTTP, that is a client of a supervisor."""
