"""The records that the deciding packages share, with their state tables, events and ports.

Nothing here acts by itself. `states.py` says which changes are legal, `routing.py` which
generation takes a call, and `ports.py` all that a decision can do to the world.
"""
