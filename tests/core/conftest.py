import pytest
from simulation import World


@pytest.fixture
def world():
    """A simulated supervisor with nothing deployed. A module may override this to deploy first."""
    world = World()
    yield world
    world.die()
