import pytest
from fleet_rig import TEMPORAL, Fleet, Server

NO_SERVER = "Temporal's dev server is not on the PATH"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def needs_server():
    if TEMPORAL is None:
        pytest.skip(NO_SERVER)


@pytest.fixture(scope="session")
def server(needs_server, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("temporal"))
    try:
        yield server.start()
    finally:
        server.stop()


@pytest.fixture
async def fleet(server, tmp_path):
    """Each has a queue of its own, so the tests share one server."""
    fleet = Fleet(tmp_path, server.address)
    await fleet.connect()
    yield fleet
    fleet.close()
