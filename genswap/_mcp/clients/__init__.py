"""The front's clients: what each has said, what the server is told of them, and their calls."""
