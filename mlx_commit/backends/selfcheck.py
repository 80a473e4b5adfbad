"""Holds a fused kernel to the fallback, run on the CPU, on small seeded inputs."""

import math
from collections.abc import Callable, Sequence
from ctypes import Structure
from functools import partial
from typing import Any, TypeAlias

import mlx.core as mx

from . import contract, fallback
from .contract import KERNELS, Backend, Inputs, Kernel
from .probes import Variant, probes, usual_variant

Launch: TypeAlias = Callable[[Inputs, Structure], Sequence[mx.array] | None]

# Twice the documented errors, since the fallback has them too.
_TOLERANCES = {"fused": 4e-6, "next_failure": 4e-6, "entropy": 4e-4, "log_normalizer": 4e-4}
_PROBABILITY_TOLERANCE = 4e-5
_LEAST_LIKELY_DRAW = 1e-9


class _Mismatch(Exception):
    pass


def check_backend(backend: Backend) -> dict[str, str | None]:
    """For each kernel by name, what is wrong with its usual variant, or None if it passes."""

    def launch(kernel: Kernel, inputs: Inputs, settings: Structure) -> Sequence[mx.array] | None:
        return backend.launch(kernel, inputs, settings, backend.device, True)

    return {
        name: find_fault(partial(launch, kernel), usual_variant(kernel))
        for name, kernel in KERNELS.items()
    }


def find_fault(launch: Launch, variant: Variant) -> str | None:
    """What is wrong with a variant, or None. It leaves the random state alone."""
    kernel = variant.kernel
    explores = []
    try:
        for inputs, settings in probes(variant):
            # A compile error abandons an evaluation, which must then hold no other stream's work.
            mx.eval(inputs)
            outputs = launch(inputs, settings)
            if outputs is None:
                raise _Mismatch("the backend left the call to the fallback.")
            mx.eval(outputs)
            if kernel is contract.find_cutoff:
                _check_cutoff(inputs, settings, outputs[0])
            elif kernel is contract.token_stats:
                explores += _check_statistics(inputs, settings, outputs)
            else:
                _compare_all(kernel, outputs, fallback.launch(kernel, inputs, settings, mx.cpu))
        if explores and not any(explores):
            raise _Mismatch("every draw is the greedy token.")
    except _Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:  # A GPU compiler's errors have no type of their own.
        return f"{type(error).__name__}: {error}"
    return None


def _check_cutoff(inputs: Inputs, settings: Structure, cutoff: mx.array) -> None:
    """Cutoffs are equal if they keep the same tokens, which shows in the mass that is left."""
    (expected,) = fallback.launch(contract.find_cutoff, inputs, settings, mx.cpu)
    found, wanted = (
        fallback.launch(contract.token_stats, (*inputs, x, None, None), settings, mx.cpu)[3]
        for x in (cutoff, expected)
    )
    _compare("the best probability after the cutoff", found, wanted, 0)


def _check_statistics(
    inputs: Inputs, settings: Structure, outputs: Sequence[mx.array]
) -> list[bool]:
    """Each backend draws in its own way, so the fallback scores the tokens that this one drew.

    Returns, for each draw, whether it is other than the greedy token.
    """
    kernel = contract.token_stats
    *filtered, keys, token_ids = inputs
    draws = keys is not None and token_ids is None
    scored = *filtered, None, outputs[0] if draws else token_ids
    expected = list(fallback.launch(kernel, scored, settings, mx.cpu))

    sampled, confidence, greedy = (_values(x) for x in outputs[:3])
    if not all(0 <= token < inputs[0].shape[-1] for token in greedy):
        raise _Mismatch(f"greedy_ids holds an id outside the vocabulary: {greedy}.")
    # An unusable position may have any id.
    usable = [not math.isnan(x) for x in _values(expected[3])]
    for index in (0, 2):
        expected[index] = mx.where(mx.array(usable), expected[index], outputs[index], stream=mx.cpu)
    _compare_all(kernel, outputs, expected)
    if not draws:
        return []
    if any(p < _LEAST_LIKELY_DRAW for p in confidence):
        raise _Mismatch(f"it drew a token with next to no probability: {confidence}.")
    return [a != b for a, b in zip(sampled, greedy, strict=True)]


def _compare_all(kernel: Kernel, outputs: Sequence[mx.array], expected: Sequence[mx.array]) -> None:
    for name, found, wanted in zip(kernel.outputs, outputs, expected, strict=True):
        tolerance = _TOLERANCES.get(name, _PROBABILITY_TOLERANCE)
        if wanted.dtype in (mx.float16, mx.bfloat16):
            tolerance += mx.finfo(wanted.dtype).eps / 2
        _compare(name, found, wanted, tolerance)


def _compare(name: str, found: mx.array, wanted: mx.array, tolerance: float) -> None:
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        raise _Mismatch(
            f"{name} is {found.dtype} {found.shape}, not {wanted.dtype} {wanted.shape}."
        )
    for index, (a, b) in enumerate(zip(_values(found), _values(wanted), strict=True)):
        if not (a == b or abs(a - b) <= tolerance or (math.isnan(a) and math.isnan(b))):
            raise _Mismatch(f"element {index} of {name} is {a}, where pure MLX gives {b}.")


def _values(array: mx.array) -> list[Any]:
    values: Any = mx.flatten(array, stream=mx.cpu).tolist()
    return list(values)
