"""The supervisor process. It is private: `genswap run` and `genswap.Supervisor` start it.

Each package imports only those before it in these two lists.

    deciding, with no I/O    tasks, model, tables, calls, seats and services, deploys, core
    doing                    system, processes and storage, api, adapters

The deciding packages reach the world only through `model/ports.py`. `assembly.py` gives them the
real world, and `server.py` runs the result.
"""
