"""The clients. Each method is written once, in `methods.py`, and runs blocking or awaited."""
