"""What is built on calls: jobs, sessions, asks, and the requests of a running handler."""
