"""One generation, from the order to deploy it until it is live, and at last retired.

`deployer.py` takes each order through `preparation.py` and then `activation.py`, whose switch
is the one place where a generation goes live.
"""
