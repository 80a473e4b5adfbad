import mlx.core as mx
import pytest

from mlx_commit import use_backend
from tests.gpu.simulated import simulated_metal


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with mx.stream(mx.cpu):
        yield


@pytest.fixture
def simulator():
    """Forces the simulated Metal backend."""
    with simulated_metal() as simulator, use_backend("metal"):
        yield simulator
