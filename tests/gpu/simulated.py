"""The real Metal backend, with the simulator in place of Apple's compiler and GPU."""

import contextlib
import dataclasses
import functools
from unittest import mock

import mlx.core as mx

from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import METAL, GpuBackend
from tests.metal_sim import Simulator, require_simulator

STRICT = ("sanitize", "race")


class _TrustingBackend(GpuBackend):
    def _find_fault(self, variant, group_size):
        return None


def simulated_backend(make_kernel, dialect=METAL, checks=True):
    """A new backend, which has checked no variant yet. Without `checks`, it never will."""
    dialect = dataclasses.replace(dialect, is_available=lambda: True, make_kernel=make_kernel)
    return (GpuBackend if checks else _TrustingBackend)(dialect, mx.cpu)


@functools.cache
def _shared(checks):
    simulator = Simulator()
    return simulator, simulated_backend(simulator.metal_kernel, checks=checks)


@contextlib.contextmanager
def simulated_metal(modes=STRICT, checks=False):
    """Register the simulated backend as "metal", and yield its simulator with no launches noted.

    It comes after the native CPU backend, so it takes `use_backend("metal")` to run. The first-use
    check takes longer than most tests, so it runs only with `checks`, and once for all of them.
    """
    require_simulator()
    simulator, backend = _shared(checks)
    simulator.launches.clear()
    others = {name: other for name, other in BACKENDS.items() if name != "metal"}
    with (
        mock.patch.object(simulator, "modes", tuple(modes)),
        mock.patch.dict(BACKENDS, {**others, "metal": backend}, clear=True),
    ):
        yield simulator
