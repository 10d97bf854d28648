"""The supervisor process. Private: `genswap run` and `genswap.Supervisor` start it.

`core.py` joins the modules that decide, which do no I/O and reach the world through `ports.py`.
`server.py` gives them the real world.
"""
