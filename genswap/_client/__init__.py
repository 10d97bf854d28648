"""The clients. Each method is written once, for blocking and awaited use: see `steps.py`."""
