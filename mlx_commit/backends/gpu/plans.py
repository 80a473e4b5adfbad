"""How each kernel is launched: its grid, its constant inputs, and the pass that precedes it."""

import math
from collections.abc import Callable, Sequence
from ctypes import Structure
from functools import cache, partial
from typing import Any, TypeAlias

import mlx.core as mx

from .. import contract
from ..contract import Inputs, Kernel, StreamOrDevice
from ..probes import SHORT_INPUT
from .dialects import Dialect, kernel_source

# From a kernel's inputs to its outputs.
Plan: TypeAlias = Callable[[Inputs], Sequence[mx.array]]

LANES = 32
TILE = 1024
TILES_PER_SIMDGROUP = 2
LARGEST_VOCAB = 2**24
LARGEST_RANKED_CANVAS = 4096
LARGEST_EXTENT = 2**30
MOST_LOGIT_AXES = 9  # CUDA passes at most 10 strides, and a short input gains an axis.
_LARGEST_GRID_SIDE = 65535  # CUDA's, along y and z.
_SUMMARY_FLOATS = 3

# The fields of Given in launch.h, each with the type of the placeholder for an absent input.
_GIVEN = {
    "valid_mask": mx.bool_,
    "positions": mx.int32,
    "remaining": mx.int32,
    "active": mx.bool_,
    "jump_rows": mx.bool_,
    "token_ids": mx.int32,
    "candidates": mx.bool_,
    "temperature": mx.float32,
    "marks": mx.uint32,
    "cutoff": mx.float32,
    "keys": mx.uint32,
}
_LOGIT_INPUTS = ("logits", "temperature", "marks", "cutoff")


def is_supported(kernel: Kernel, inputs: Inputs) -> bool:
    """Whether a call is within the limits of the GPU kernels."""
    if any(x is not None and x.dtype in (mx.float64, mx.complex64) for x in inputs):
        return False
    rows, width = _extent(kernel, inputs)
    if _reads_logits(kernel) and (width > LARGEST_VOCAB or inputs[0].ndim > MOST_LOGIT_AXES):
        return False
    if kernel is contract.accept_ranked and width > LARGEST_RANKED_CANVAS:
        return False
    return max(rows, width) <= LARGEST_EXTENT


def make_plan(
    dialect: Dialect,
    kernel: Kernel,
    inputs: Inputs,
    settings: Structure,
    group_size: int,
    stream: StreamOrDevice,
) -> Plan:
    """A launcher for inputs of these shapes and types. It keeps none of the arrays."""
    shapes, dtypes = kernel.layout(inputs, settings)
    rows, width = _extent(kernel, inputs)
    if kernel is contract.mark_tokens:
        width = shapes[0][1]
    lengths = {name: len(x) for name, x in zip(kernel.inputs, inputs, strict=True) if x is not None}
    given = [rows // lengths[name] if name in lengths else 0 for name in _GIVEN]
    words = mx.array([rows, width, *given, *memoryview(bytes(settings)).cast("I")], mx.uint32)

    def launcher(
        name: str, names: tuple[str, ...], outputs: tuple[str, ...], threads: int, **layout: Any
    ) -> Callable[..., list[mx.array]]:
        program = _program(dialect, name, (*names, "launch_words"), outputs)
        return partial(program, **_grid(rows, threads, group_size), **layout, stream=stream)

    layout = {"output_shapes": shapes, "output_dtypes": dtypes}
    threads = _threads_per_row(kernel, width, group_size)
    if not _reads_logits(kernel):
        names = kernel.inputs
        launch = launcher(kernel.name, names, kernel.outputs, threads, **layout)
        return lambda arrays: launch(inputs=[*_with_placeholders(names, arrays), words])

    # find_cutoff reads logits as the others do, with no cutoff, so its output takes another name.
    absent = [None] if kernel is contract.find_cutoff else []
    outputs = ("least_kept",) if absent else kernel.outputs
    names = (*_LOGIT_INPUTS, *kernel.inputs[len(_LOGIT_INPUTS) :])
    tiles = -(-width // TILE)
    summarize = launcher(
        "summarize_tiles",
        _LOGIT_INPUTS,
        ("summaries",),
        -(-tiles // TILES_PER_SIMDGROUP) * LANES,
        output_shapes=[(rows, tiles, _SUMMARY_FLOATS)],
        output_dtypes=[mx.float32],
    )
    finish = launcher(kernel.name, (*names, "summaries"), outputs, threads, **layout)

    def launch_both(arrays: Inputs) -> list[mx.array]:
        bound = _with_placeholders(names, [*arrays, *absent])
        bound[0] = _in_device_memory(bound[0], stream)
        (summaries,) = summarize(inputs=[*bound[: len(_LOGIT_INPUTS)], words])
        return finish(inputs=[*bound, _in_device_memory(summaries, stream), words])

    return launch_both


def _reads_logits(kernel: Kernel) -> bool:
    return kernel.inputs[0] == "logits"


def _extent(kernel: Kernel, inputs: Inputs) -> tuple[int, int]:
    """The rows of a launch, and how wide each is."""
    first = inputs[0]
    if kernel is contract.commit_confidence:
        return 1, first.size
    if kernel is contract.commit_reasons:
        return first.size, 0 if inputs[-1] is None else inputs[-1].shape[1]
    return math.prod(first.shape[:-1]), first.shape[-1]


def _threads_per_row(kernel: Kernel, width: int, group_size: int) -> int:
    match kernel:
        case contract.commit_confidence | contract.mark_tokens:
            return width
        case contract.token_stats | contract.top_two_margin | contract.accept_draft:
            return LANES
        case contract.token_probabilities:
            return -(-width // TILE) * LANES
        case _:
            return min(max(width, 1), group_size)


def _grid(rows: int, threads: int, group_size: int) -> dict[str, tuple[int, int, int]]:
    """Whole threadgroups, of a power of two, since CUDA rounds a grid up and Metal does not."""
    size = min(max(1 << (threads - 1).bit_length(), LANES), group_size)
    layers = -(-rows // _LARGEST_GRID_SIDE)
    grid = -(-threads // size) * size, -(-rows // layers), layers
    return {"grid": grid, "threadgroup": (size, 1, 1)}


@cache
def _program(dialect: Dialect, name: str, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Any:
    header, body = kernel_source(name, dialect.prelude)
    return dialect.make_kernel(
        name=f"mlx_commit_{name}",
        input_names=inputs,
        output_names=outputs,
        source=body,
        header=header,
        ensure_row_contiguous="logits" not in inputs,
    )


def _with_placeholders(names: tuple[str, ...], arrays: Inputs) -> list[mx.array]:
    return [_placeholder(name) if x is None else x for name, x in zip(names, arrays, strict=True)]


@cache
def _placeholder(name: str) -> mx.array:
    # One key is the usual input, so a temperature of 0, which draws nothing, compiles nothing new.
    return mx.array([[0] * (2 if name == "keys" else SHORT_INPUT)], _GIVEN[name])


def _in_device_memory(x: mx.array, stream: StreamOrDevice) -> mx.array:
    """A view that starts with ``x``, and is too long for Metal to bind as a constant."""
    if x.size >= SHORT_INPUT:
        return x
    return mx.broadcast_to(x, (SHORT_INPUT, *x.shape), stream=stream)
