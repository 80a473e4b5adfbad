import pytest

from tests.metal_sim import require_simulator


@pytest.fixture(autouse=True)
def _simulator_is_available():
    require_simulator()
