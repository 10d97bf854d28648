"""A `command` plugin: an MCP server that runs as the child of a worker."""
