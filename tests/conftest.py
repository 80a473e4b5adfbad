"""The ``backend`` fixture, which runs a test once on each backend. Choose among them with -k."""

import mlx.core as mx
import pytest

from tests.conformance import backends
from tests.fusion import precompile_mlx_header


def pytest_addoption(parser):
    parser.addoption(
        "--like-a-mac",
        action="store_true",
        help="make the Metal simulator the default backend, and leave models in bfloat16",
    )


@pytest.fixture(scope="session", autouse=True)
def _machine(request):
    if not request.config.getoption("--like-a-mac"):
        yield
        return
    from tests.like_a_mac import like_a_mac  # It needs the `models` extra.

    with like_a_mac():
        yield


def pytest_sessionstart():
    precompile_mlx_header()


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        only_on, numerics = map(metafunc.definition.get_closest_marker, ("only_on", "numerics"))
        labels = backends.labels_by_kind(every_build=numerics is not None)
        kinds = only_on.args if only_on else labels if numerics else backends.USUAL_KINDS
        if metafunc.config.getoption("--like-a-mac"):
            labels |= {"gpu": labels["simulated"], "simulated": []}
        chosen = [label for kind in kinds for label in labels[kind]]
        metafunc.parametrize("backend", chosen, indirect=True)


@pytest.fixture
def backend(request):
    with backends.running(request.param, _simulator_modes(request.node)) as running:
        yield running


def _simulator_modes(test):
    if test.config.getoption("--like-a-mac"):
        return ("fast",)
    if marker := test.get_closest_marker("modes"):
        return marker.args
    # float16 differs from bfloat16 only in how a number is converted.
    is_half = any(x is mx.float16 for x in test.callspec.params.values())
    return backends.about_types.args if is_half else backends.STRICT
