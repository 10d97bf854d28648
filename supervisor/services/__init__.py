"""What is built on calls: jobs, sessions, asks, `every` functions, and a handler's requests."""
