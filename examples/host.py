"""A host that runs its own supervisor: python examples/host.py"""

import tempfile
from pathlib import Path

from genswap import Supervisor

bundle = Path(__file__).parent / "plugins"

with tempfile.TemporaryDirectory() as state, Supervisor(bundle, state=state) as supervisor:
    client = supervisor.client()
    print(client.call("greeter.greet", {"name": "Ada"}))
    print(client.call("reports.build", {"year": 2026}, on_ask=lambda question: True))
