"""Every kernel in pure MLX: the definition that the fused backends are held to."""

from collections.abc import Callable, Sequence
from ctypes import Structure

import mlx.core as mx

from ..contract import KERNELS, Inputs, Kernel, StreamOrDevice
from ..streams import on_stream
from . import acceptance, filters, policy, softmax

_FUNCTIONS: dict[str, Callable[..., mx.array | Sequence[mx.array]]] = {
    name: function
    for module in (acceptance, filters, policy, softmax)
    for name, function in vars(module).items()
    if name in KERNELS
}


def launch(
    kernel: Kernel, inputs: Inputs, settings: Structure, stream: StreamOrDevice = None
) -> Sequence[mx.array]:
    with on_stream(stream):
        outputs = _FUNCTIONS[kernel.name](settings, *inputs)
    return [outputs] if isinstance(outputs, mx.array) else outputs
