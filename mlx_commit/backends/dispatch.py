"""The one way from an op to a backend."""

from collections.abc import Sequence
from ctypes import Structure

import mlx.core as mx

from . import fallback
from .choice import BACKENDS, FALLBACK, choose
from .contract import Inputs, Kernel, StreamOrDevice


def dispatch(
    kernel: Kernel, inputs: Inputs, settings: Structure, stream: StreamOrDevice, fused: bool = True
) -> Sequence[mx.array]:
    """Run a kernel. ``fused=False`` sends a rare argument form to the fallback."""
    name, forced = choose(stream)
    if fused and name != FALLBACK and inputs[0].size:
        backend = BACKENDS[name]
        target = backend.device if stream is None else stream
        outputs = backend.launch(kernel, inputs, settings, target, forced)
        if outputs is not None:
            return outputs
    return fallback.launch(kernel, inputs, settings, stream)
