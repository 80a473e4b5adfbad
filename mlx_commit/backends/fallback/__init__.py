"""Every kernel in pure MLX: the definition that the fused backends are held to.

A kernel is the function of its name. It takes the operands and the settings, and returns its one
output, or a dict of them. If a fused kernel may choose other tokens than the fallback would, and no
operand can name them, a function `NAME_with` takes that kernel's results too, and describes those.
"""

from collections.abc import Callable
from ctypes import Structure
from typing import Any

import mlx.core as mx

from ...contract.schema import Kernel, Operands, Results, Unit
from ..streams import StreamOrDevice, on_stream
from . import acceptance, drafts, edits, embedding, filters, logprobs, policy, softmax
from .by_row import resolved

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: function
    for module in (acceptance, drafts, edits, embedding, filters, logprobs, policy, softmax)
    for name, function in vars(module).items()
}


def launch(
    kernel: Kernel,
    operands: Operands,
    settings: Structure,
    stream: StreamOrDevice = None,
    chosen: Results | None = None,
) -> Results:
    with on_stream(stream):
        if kernel.work.unit is Unit.POSITION and kernel.is_empty(operands):
            return kernel.Results._make(
                mx.zeros(*spec) for spec in kernel.layout(operands, settings)
            )
        if chosen is not None and kernel.describing:
            operands = kernel.describing(operands, chosen)
        arguments = operands, resolved(kernel, operands, settings)
        if chosen is not None and (describe := _FUNCTIONS.get(f"{kernel.name}_with")):
            outputs = describe(*arguments, chosen)
        else:
            outputs = _FUNCTIONS[kernel.name](*arguments)
    return kernel.Results(**outputs) if isinstance(outputs, dict) else kernel.Results(outputs)
