import pytest

from tests.conformance import backends


@pytest.fixture
def native():
    """The backend on which the patch serves the most. Each kernel is tested on all elsewhere."""
    with backends.running(backends.labels_by_kind()["native"][0]) as running:
        yield running
