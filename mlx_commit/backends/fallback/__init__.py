"""Every kernel in pure MLX: the definition that the fused backends are held to.

A function takes the operands and the settings, and returns its one output, or a dict of them.
"""

from ctypes import Structure

import mlx.core as mx

from ...contract.schema import Kernel, Operands, Results, Unit
from ..streams import StreamOrDevice, on_stream
from . import acceptance, drafts, edits, embedding, filters, logprobs, policy, softmax  # noqa: F401
from .by_row import resolved
from .registry import DEFINITIONS, DESCRIPTIONS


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
        arguments = operands, resolved(kernel, operands, settings)
        if chosen is not None and kernel in DESCRIPTIONS:
            outputs = DESCRIPTIONS[kernel](*arguments, chosen)
        else:
            outputs = DEFINITIONS[kernel](*arguments)
    return kernel.Results(**outputs) if isinstance(outputs, dict) else kernel.Results(outputs)
