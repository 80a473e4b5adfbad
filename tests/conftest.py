"""The ``backend`` fixture, which runs a test once on every backend. Choose among them with -k."""

import pytest

from tests.conformance import backends


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(*kinds): the kinds of backend that a test is for")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        labels = backends.labels_by_kind()
        marker = metafunc.definition.get_closest_marker("only_on")
        chosen = [label for kind in (marker.args if marker else labels) for label in labels[kind]]
        metafunc.parametrize("backend", chosen, indirect=True)


@pytest.fixture
def backend(request):
    with backends.running(request.param) as running:
        yield running
