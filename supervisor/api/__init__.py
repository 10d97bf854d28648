"""The wire's ops. `operations.py` has them as plain methods, and `gateway.py` translates."""
