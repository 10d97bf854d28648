import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from rig import Rig

# Seeded: the same examples on every machine. EXAMPLES=5000 looks further.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 150)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A script's background job starts with Ctrl-C ignored, and the commands under test would inherit
# that. They do not inherit a handler.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.close()


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    """One supervisor for a module's tests that only call it."""
    rig = Rig(tmp_path_factory.mktemp("shared"))
    yield rig
    rig.close()


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", ())
    if count := sum("Temporal's dev server" in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"Skipped {count} tests that need Temporal's dev server. `make test-fleet` runs them."
        )
