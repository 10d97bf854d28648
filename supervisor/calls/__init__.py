"""One call, from its admission to its one end.

`machine.py` moves it along, `dispatch.py` gives it a worker, `hooks.py` runs its gates, and
`verdicts.py` decides whether `retries.py` gives it another attempt.
"""
