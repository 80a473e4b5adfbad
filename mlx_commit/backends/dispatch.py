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
    results = dispatch_fused(kernel, operands, settings, stream) if fused else None
    return results or fallback.launch(kernel, operands, settings, stream)


def dispatch_fused(
    kernel: Kernel, operands: Operands, settings: Structure, stream: StreamOrDevice
) -> Results | None:
    """Run a kernel, or give None if only the fallback can."""
    name, forced = choose(stream)
    if name == FALLBACK or kernel.is_empty(operands):
        return None
    backend = BACKENDS[name]
    target = backend.device if stream is None else stream
    return backend.launch(kernel, operands, settings, target, forced)
