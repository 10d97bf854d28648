"""Tools on a fleet: Temporal stores and retries each call, and a supervisor makes each attempt.

    a program     calling.py      starts the workflow, which `following.py` watches
    a workflow    workflows.py    `call_tool`, which `scheduling.py` turns into activities
    the bridge    bridge/         runs each activity as an ordinary client of its supervisor

`contract.py` has all that passes between them.
"""
