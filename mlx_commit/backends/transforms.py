"""The rules for vmap, vjp, jvp and shapeless compile that all fused backends share."""

import math
from collections.abc import Callable, Sequence
from ctypes import Structure
from typing import Any

import mlx.core as mx

from ..contract.logits import EVERY_OPTION, Scaling
from ..contract.logprobs import TOKEN_LOGPROBS
from ..contract.schema import Extent, Kernel, Operands, Results, Shape
from . import fallback
from .fallback.masks import packed_flags

# Runs a kernel with the settings of the call that is being transformed.
Relaunch = Callable[[Kernel, Operands], Results]


def vmap(
    launch: Relaunch, kernel: Kernel, operands: Operands, axes: Sequence[int | None]
) -> list[mx.array]:
    """Fold the mapped axis into the batch, so that it stays one launch. It comes back as axis 0."""
    mapped = {
        name: mx.moveaxis(x, axis, 0)
        for (name, x), axis in zip(operands._asdict().items(), axes, strict=True)
        if axis is not None
    }
    size = len(next(iter(mapped.values())))
    shared = {operand.name for operand in kernel.inputs if operand.extent is Extent.SHARED}

    if shared & mapped.keys():
        pieces = ({name: x[i] for name, x in mapped.items()} for i in range(size))
        calls = [launch(kernel, operands._replace(**piece)) for piece in pieces]
        return [mx.stack(list(outputs)) for outputs in zip(*calls, strict=True)]

    def fold(name: str, x: mx.array) -> mx.array:
        whole = mapped[name] if name in mapped else mx.broadcast_to(x, (size, *x.shape))
        return mx.flatten(whole, 0, 1)

    folded = {x.name: fold(x.name, y) for x, y in kernel.present(operands) if x.name not in shared}
    return [mx.unflatten(x, 0, (size, -1)) for x in launch(kernel, operands._replace(**folded))]


def vjp(
    launch: Relaunch,
    kernel: Kernel,
    settings: Structure,
    operands: Operands,
    outputs: Sequence[mx.array],
    cotangents: Sequence[mx.array],
) -> Operands:
    """A cotangent for each operand that is present."""
    results = {operand.name: mx.zeros_like(x) for operand, x in kernel.present(operands)}
    sources = _floats(operands)
    found = kernel.Results._make(map(mx.stop_gradient, outputs))
    if backward := kernel.backward(operands, settings):
        known = operands._asdict() | found._asdict() | {"cotangents": cotangents[0]}
        first = kernel.inputs[0].name
        (results[first],) = launch(
            backward, backward.Operands._make(known[x.name] for x in backward.inputs)
        )
        del sources[first]
    if kernel.differentiable and sources:
        function, targets = _smooth_part(launch, kernel, settings, operands, list(sources), found)
        given = kernel.Results(*cotangents)
        _, pulled = mx.vjp(function, [*sources.values()], [getattr(given, y) for y in targets])
        results.update(zip(sources, pulled, strict=True))
    return kernel.Operands(**results)


def jvp(
    launch: Relaunch,
    kernel: Kernel,
    settings: Structure,
    operands: Operands,
    tangents: Sequence[mx.array | None],
) -> list[mx.array]:
    """A tangent for each output. ``tangents`` holds None where an operand has none."""
    outputs = launch(kernel, operands)
    results = {name: mx.zeros_like(x) for name, x in outputs._asdict().items()}
    moving = _floats(kernel.Operands(*tangents))
    sources = {name: x for name, x in _floats(operands).items() if name in moving}
    if kernel.differentiable and sources:
        found = kernel.Results._make(map(mx.stop_gradient, outputs))
        function, targets = _smooth_part(launch, kernel, settings, operands, list(sources), found)
        _, pushed = mx.jvp(function, [*sources.values()], [moving[name] for name in sources])
        results.update(zip(targets, pushed, strict=True))
    return [*results.values()]


def _smooth_part(
    launch: Relaunch,
    kernel: Kernel,
    settings: Structure,
    operands: Operands,
    sources: list[str],
    chosen: Results,
) -> tuple[Callable[..., list[mx.array]], list[str]]:
    """The fallback as a function from the named operands to its float outputs, and their names."""
    targets, masks = list(_floats(chosen)), _masks_for_cutoff(launch, operands)

    def function(*floats: mx.array) -> list[mx.array]:
        replaced = operands._replace(**dict(zip(sources, floats, strict=True)) | masks)
        results = fallback.launch(kernel, replaced, settings, chosen=chosen)
        # MLX would pass over an output that ends in a stop_gradient, but not over its cotangent.
        return [getattr(results, name) * 1 for name in targets]

    return function, targets


def _masks_for_cutoff(launch: Relaunch, operands: Operands) -> dict[str, Any]:
    """Operands that tell the fallback which tokens a fused kernel keeps, where its cutoff cannot.

    The fallback rounds an adjusted logit in its own way, and could lose the token on the cutoff.
    """
    given = {name: x for name, x in operands._asdict().items() if x is not None}
    if "cutoff" not in given or "adjusted_ids" not in given:
        return {}
    fixed = {x: mx.stop_gradient(given[x]) for x in ("logits", *EVERY_OPTION) if x in given}
    shape = operands.logits.shape
    every_id = mx.broadcast_to(mx.arange(shape[-1]), shape)
    logprobs = launch(TOKEN_LOGPROBS, TOKEN_LOGPROBS.Operands(token_ids=every_id, **fixed)).logprobs
    # An unusable position has NaN throughout. It keeps no token, and so stays unusable.
    return {"allowed": packed_flags(logprobs > -math.inf), "cutoff": None}


def _floats(arrays: Any) -> dict[str, mx.array]:
    named = arrays._asdict().items()
    return {name: x for name, x in named if x is not None and mx.issubdtype(x.dtype, mx.floating)}


def replayed_shapes(kernel: Kernel, settings: Structure, operands: Operands) -> list[Shape]:
    """A shapeless ``mx.compile`` brings new shapes, without the op that would check them."""
    # Masks and filters were made for the vocabulary that was traced.
    if isinstance(settings, Scaling) and operands.logits.shape[-1] != settings.vocab:
        raise ValueError(
            f"[{kernel.name}] A shapeless compile cannot change the vocabulary, from "
            f"{settings.vocab} to {operands.logits.shape[-1]}. Compile once for each."
        )
    if name := kernel.misfit(operands, settings):
        raise ValueError(
            f"[{kernel.name}] In a shapeless compile, {name} of shape "
            f"{getattr(operands, name).shape} is empty or does not fit the other arrays. "
            "Compile without shapeless."
        )
    return [spec.shape for spec in kernel.layout(operands, settings)]
