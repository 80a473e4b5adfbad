"""The vmap, vjp and jvp rules that all fused backends share."""

from collections.abc import Callable, Sequence
from ctypes import Structure

import mlx.core as mx

from . import contract, fallback
from .contract import SHARED, Inputs, Kernel

Launch = Callable[[Inputs], Sequence[mx.array]]


def vmap(
    launch: Launch, kernel: Kernel, inputs: Inputs, axes: Sequence[int | None]
) -> list[mx.array]:
    """Fold the mapped axis into the batch, so that it stays one launch. It comes back as axis 0."""
    moved = [
        x if axis is None else mx.moveaxis(x, axis, 0) for x, axis in zip(inputs, axes, strict=True)
    ]
    mapped = [axis is not None for axis in axes]
    size = moved[mapped.index(True)].shape[0]
    operands = list(zip(kernel.inputs, moved, mapped, strict=True))

    if any(is_mapped and name in SHARED for name, _, is_mapped in operands):
        calls = [launch([x[i] if m else x for _, x, m in operands]) for i in range(size)]
        return [mx.stack(list(outputs)) for outputs in zip(*calls, strict=True)]

    def fold(name: str, x: mx.array | None, is_mapped: bool) -> mx.array | None:
        if x is None or name in SHARED:
            return x
        return mx.flatten(x if is_mapped else mx.broadcast_to(x, (size, *x.shape)), 0, 1)

    batch = moved[0].shape[mapped[0]]
    outputs = launch([fold(*operand) for operand in operands])
    return [x.reshape(size, batch, *x.shape[1:]) for x in outputs]


def vjp(
    kernel: Kernel,
    settings: Structure,
    inputs: Inputs,
    outputs: Sequence[mx.array],
    cotangents: Sequence[mx.array],
) -> list[mx.array | None]:
    """A cotangent for each input that is present."""
    results = [None if x is None else mx.zeros_like(x) for x in inputs]
    if kernel.differentiable:
        function, sources, targets = _smooth_part(kernel, settings, inputs, outputs)
        _, pulled = mx.vjp(function, [inputs[i] for i in sources], [cotangents[i] for i in targets])
        for index, cotangent in zip(sources, pulled, strict=True):
            results[index] = cotangent
    return results


def jvp(
    launch: Launch, kernel: Kernel, settings: Structure, inputs: Inputs, tangents: Inputs
) -> list[mx.array]:
    """A tangent for each output. ``tangents`` holds None where an input has none."""
    outputs = launch(inputs)
    results = [mx.zeros_like(x) for x in outputs]
    if kernel.differentiable:
        function, sources, targets = _smooth_part(kernel, settings, inputs, outputs)
        given = [mx.zeros_like(inputs[i]) if tangents[i] is None else tangents[i] for i in sources]
        _, pushed = mx.jvp(function, [inputs[i] for i in sources], given)
        for index, tangent in zip(targets, pushed, strict=True):
            results[index] = tangent
    return results


def _smooth_part(
    kernel: Kernel, settings: Structure, inputs: Inputs, outputs: Sequence[mx.array]
) -> tuple[Callable[..., list[mx.array]], list[int], list[int]]:
    """The fallback as a function from float inputs to float outputs, and the indices of both."""
    operands = list(inputs)
    if kernel is contract.token_stats:
        # The fallback would draw other tokens than the fused kernel did.
        operands[kernel.inputs.index("token_ids")] = mx.stop_gradient(outputs[0])
    sources, targets = _floats(operands), _floats(outputs)

    def function(*floats: mx.array) -> list[mx.array]:
        replaced = dict(zip(sources, floats, strict=True))
        arrays = [replaced.get(index, x) for index, x in enumerate(operands)]
        results = fallback.launch(kernel, arrays, settings)
        return [results[index] for index in targets]

    return function, sources, targets


def _floats(arrays: Inputs) -> list[int]:
    return [
        i for i, x in enumerate(arrays) if x is not None and mx.issubdtype(x.dtype, mx.floating)
    ]
