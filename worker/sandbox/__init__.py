"""A confined worker's own part. It was confined before it started, and cannot undo that."""
