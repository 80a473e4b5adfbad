"""Which kernels run under a patch."""

from contextlib import contextmanager

from mlx_commit import patch


@contextmanager
def patched(backend, *names, **options):
    """Patch, and give the launches from then on. Those of the patch's own probes do not count."""
    with patch(*names, **options):
        backend.launches.clear()
        yield backend.launches
