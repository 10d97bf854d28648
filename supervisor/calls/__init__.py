"""One call, from its admission to its one end.

`machine.py` moves it along, `dispatch.py` gives it a worker, `gates.py` and `hooks.py` run its
hooks, `clocks.py` times it, `streams.py` passes on its items, and `retries.py` decides whether it
gets another attempt. `rerouting.py` sends it elsewhere if a swap or a crash overtakes it while it
waits.
"""
