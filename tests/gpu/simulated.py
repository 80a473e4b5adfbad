"""The real Metal backend, with the simulator in place of Apple's compiler and GPU."""

import contextlib
import dataclasses
import functools
from unittest import mock

import mlx.core as mx

from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import METAL, GpuBackend
from tests.metal_sim import Simulator, require_simulator

CHECKED = ("sanitize", "race")


def simulated_backend(make_kernel, dialect=METAL):
    """A new backend, which has checked no variant yet."""
    dialect = dataclasses.replace(dialect, is_available=lambda: True, make_kernel=make_kernel)
    return GpuBackend(dialect, mx.cpu)


@functools.cache
def _shared(modes):
    simulator = Simulator(modes)
    return simulator, simulated_backend(simulator.metal_kernel)


@contextlib.contextmanager
def simulated_metal(modes=CHECKED):
    """Register the simulated backend as "metal", and yield its simulator with no launches noted.

    It comes after the native CPU backend, so it takes `use_backend("metal")` to run. Calls with the
    same modes share one backend, so that each variant is checked once.
    """
    require_simulator()
    simulator, backend = _shared(tuple(modes))
    simulator.launches.clear()
    others = {name: other for name, other in BACKENDS.items() if name != "metal"}
    with mock.patch.dict(BACKENDS, {**others, "metal": backend}, clear=True):
        yield simulator
