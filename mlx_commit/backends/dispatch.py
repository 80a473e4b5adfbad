"""The one way from an op to a backend."""

from ctypes import Structure

from ..contract.schema import Kernel, Operands, Results
from . import fallback
from .choice import BACKENDS, FALLBACK, choose
from .streams import StreamOrDevice


def dispatch(
    kernel: Kernel,
    operands: Operands,
    settings: Structure,
    stream: StreamOrDevice,
    fused: bool = True,
) -> Results:
    """Run a kernel. ``fused=False`` sends a rare argument form to the fallback."""
    name, forced = choose(stream)
    if fused and name != FALLBACK and not kernel.is_empty(operands):
        backend = BACKENDS[name]
        target = backend.device if stream is None else stream
        results = backend.launch(kernel, operands, settings, target, forced)
        if results is not None:
            return results
    return fallback.launch(kernel, operands, settings, stream)
