"""How a kernel is launched: its grid, its constant inputs, and the stages that precede it."""

import math
from collections.abc import Callable, Iterable, Sequence
from ctypes import Structure
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import mlx.core as mx

from ...contract.schema import Kernel, Operand, Operands, Threads, Unit
from ...contract.settings import INT32_MAX, GpuSize
from ..selfcheck import Variant
from ..streams import StreamOrDevice
from .dialects import Dialect
from .sources import bound_inputs, buffer_name, kernel_source

Plan: TypeAlias = Callable[[Operands], Sequence[mx.array]]

LARGEST_EXTENT = 2**30
MOST_STRIDED_AXES = 9  # CUDA passes at most 10 strides, and a short input gains an axis.
_LARGEST_GRID_SIDE = 65535  # CUDA's, along y and z.


class Target(NamedTuple):
    dialect: Dialect
    group_size: int
    stream: StreamOrDevice


def is_supported(kernel: Kernel, operands: Operands, settings: Structure) -> bool:
    """Whether a call is within the limits of the GPU kernels."""
    for operand, x in kernel.present(operands):
        if x.dtype in (mx.float64, mx.complex64):
            return False
        if operand.in_place and len(x.shape) > MOST_STRIDED_AXES:
            return False
    rows, width = _extent(kernel, operands, settings)
    return max(rows, width) <= LARGEST_EXTENT and kernel.work.suits_gpu(rows, width)


def make_plan(target: Target, variant: Variant, operands: Operands, settings: Structure) -> Plan:
    """A launcher for operands of these shapes and types. It keeps none of the arrays."""
    kernel = variant.kernel
    types = dict(zip(kernel.Operands._fields, variant.input_types, strict=True))
    given = {operand.name: x for operand, x in kernel.present(operands)}
    stages = [*kernel.work.stages(operands, settings), kernel]
    launches = []
    for stage in stages:
        own = stage.Operands._make(map(given.get, stage.Operands._fields))
        launches.append(_stage(target, stage, own, settings, given, types))
        given |= _fed(stage, stage.layout(own, settings))

    in_place = {operand.name for operand in kernel.inputs if operand.in_place}
    shortest, stream = target.dialect.shortest_input, target.stream
    # MLX can make inputs contiguous itself, but only all of them, and it would copy a padded view.
    own_layout = bool(in_place) or any(math.prod(x.shape) < shortest for x in given.values())

    def long_enough(x: mx.array) -> mx.array:
        return x if x.size >= shortest else mx.broadcast_to(x, (shortest, *x.shape), stream=stream)

    def bind(name: str, x: mx.array) -> mx.array:
        if not own_layout:
            return x
        return long_enough(x if name in in_place else mx.contiguous(x, stream=stream))

    def plan(arrays: Operands) -> Sequence[mx.array]:
        bound = {name: bind(name, x) for name, x in arrays._asdict().items() if x is not None}
        for stage, launch in zip(stages[:-1], launches, strict=False):
            bound |= _fed(stage, map(long_enough, launch(bound, own_layout)))
        return launches[-1](bound, own_layout)

    return plan


def _fed(stage: Kernel, outputs: Iterable[Any]) -> dict[str, Any]:
    return {x.feeds: y for x, y in zip(stage.outputs, outputs, strict=True) if x.feeds}


def _stage(
    target: Target,
    kernel: Kernel,
    operands: Operands,
    settings: Structure,
    specs: dict[str, Any],
    types: dict[str, mx.Dtype],
) -> Callable[[dict[str, mx.array], bool], Sequence[mx.array]]:
    """One launch, as a function of the bound arrays by name."""
    rows, width = _extent(kernel, operands, settings)
    inputs, layout = bound_inputs(kernel), kernel.layout(operands, settings)

    def binding(declared: Any, x: Any) -> tuple[int, int]:
        """How many rows an entry serves, and how long it is. See Binding in launch.h."""
        if x is None:
            return 0, 0
        entries = kernel.entries(declared, x.shape, rows) if isinstance(declared, Operand) else rows
        return rows // entries, min(math.prod(x.shape) // entries, INT32_MAX)

    arrays = [(x, specs.get(x.name)) for x in inputs] + [*zip(kernel.outputs, layout, strict=True)]
    bindings = [number for pair in arrays for number in binding(*pair)]
    numbers = [rows, width, *bindings, *memoryview(bytes(settings)).cast("I")]
    words = mx.array(numbers + [0] * (target.dialect.shortest_input - len(numbers)), mx.uint32)
    # Binding an absent operand to a placeholder lets one compiled kernel serve with and without.
    placeholders = {
        x.name: _placeholder(types.get(x.name, x.dtype)) for x in inputs if x.name not in specs
    }
    options = {
        **_grid(rows, _threads(kernel.work.threads, width, target.group_size), target.group_size),
        "output_shapes": [spec.shape for spec in layout],
        "output_dtypes": [spec.dtype for spec in layout],
        "stream": target.stream,
    }
    program = partial(_program, target.dialect, kernel)

    def launch(bound: dict[str, mx.array], own_layout: bool) -> Sequence[mx.array]:
        known = placeholders | bound
        outputs: Sequence[mx.array] = program(own_layout)(
            inputs=[*(known[x.name] for x in inputs), words], **options
        )
        return outputs

    return launch


def _extent(kernel: Kernel, operands: Operands, settings: Structure) -> tuple[int, int]:
    """The rows of a launch, and how wide each is."""
    if kernel.work.unit is Unit.ELEMENT:
        return 1, kernel.units(operands)
    arrays = operands._asdict() | kernel.layout(operands, settings)._asdict()
    across = arrays[kernel.work.across] if kernel.work.across else operands[0]
    return kernel.units(operands), 0 if across is None else across.shape[-1]


def _threads(threads: Threads, width: int, group_size: int) -> int:
    match threads:
        case Threads.PER_COLUMN:
            return width
        case Threads.PER_FOUR_COLUMNS:
            return -(-width // 4)
        case Threads.SIMDGROUP:
            return GpuSize.LANES
        case Threads.SIMDGROUP_PER_TILE:
            return -(-width // GpuSize.TILE) * GpuSize.LANES
        case Threads.SIMDGROUP_PER_TWO_TILES:
            return -(-width // (2 * GpuSize.TILE)) * GpuSize.LANES
        case Threads.THREADGROUP:
            return min(max(width, 1), group_size)
        case Threads.THREADGROUP_PER_PART:
            return GpuSize.PARTS * group_size


def _grid(rows: int, threads: int, group_size: int) -> dict[str, tuple[int, int, int]]:
    """Whole threadgroups, of a power of two, since CUDA rounds a grid up and Metal does not."""
    size = min(max(1 << (threads - 1).bit_length(), int(GpuSize.LANES)), group_size)
    layers = -(-rows // _LARGEST_GRID_SIDE)
    grid = -(-threads // size) * size, -(-rows // layers), layers
    return {"grid": grid, "threadgroup": (size, 1, 1)}


@cache
def _program(dialect: Dialect, kernel: Kernel, own_layout: bool) -> Any:
    header, body = kernel_source(kernel, dialect.prelude)
    return dialect.make_kernel(
        name=f"mlx_commit_{kernel.name}",
        input_names=[*map(buffer_name, bound_inputs(kernel)), "launch_words"],
        output_names=[*map(buffer_name, kernel.outputs)],
        source=body,
        header=header,
        ensure_row_contiguous=not own_layout,
    )


@cache
def _placeholder(dtype: mx.Dtype) -> mx.array:
    """Long enough for any dialect, and with the axes of any entry."""
    return mx.array([[[0] * 8]], dtype)
