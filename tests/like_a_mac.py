"""A Mac, as nearly as Linux can be one: Metal serves every op, and models stay in bfloat16."""

from collections import deque
from contextlib import contextmanager
from unittest import mock

import mlx.core as mx
import mlx.nn as nn

from mlx_commit import active_backend
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.integrations import whisper
from mlx_commit.integrations.hub import loading
from tests.gpu.simulated import simulated_backend
from tests.metal_sim import Simulator, require_simulator


def half_precision_experts():
    """On a CPU, MLX has the product of a mixture of experts in float32 alone."""
    product = mx.gather_mm

    def widened(a, b, *arguments, **options):
        wide = product(a.astype(mx.float32), b.astype(mx.float32), *arguments, **options)
        return wide.astype(mx.result_type(a, b))

    return mock.patch.object(mx, "gather_mm", widened)


def _on_cpu():
    return active_backend() == "cpu"


def _widened(layer, method):
    """Sum in float32 and round once, as a GPU does. MLX's own 16-bit product takes minutes here."""
    own = getattr(layer, method)

    def call(self, x):
        if x.dtype == mx.float32 or _on_cpu():
            return own(self, x)
        return own(self, x.astype(mx.float32)).astype(mx.result_type(x, self.weight))

    return mock.patch.object(layer, method, call)


@contextmanager
def like_a_mac():
    """The simulator is the automatic choice in every thread, though in no other process."""
    require_simulator()
    simulator = Simulator(("fast",), linted=False)
    simulator.launches = deque(maxlen=0)  # A growing list would look like a leak of ours.
    metal = simulated_backend(simulator.metal_kernel, checks=False)
    with (
        mock.patch.dict(BACKENDS, metal=metal),
        mock.patch.object(loading, "on_cpu", _on_cpu),
        mock.patch.object(whisper, "on_cpu", _on_cpu),
        half_precision_experts(),
        _widened(nn.Linear, "__call__"),
        _widened(nn.Embedding, "as_linear"),
    ):
        yield
