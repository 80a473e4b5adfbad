"""The ``backend`` fixture, which runs a test once on every backend. Choose among them with -k."""

import pytest

from tests.conformance import backends


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", backends.labels(), indirect=True)


@pytest.fixture
def backend(request):
    with backends.running(request.param) as running:
        yield running
