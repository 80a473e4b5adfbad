"""How a kernel is launched: its grid, its constant inputs, and the stages that precede it."""

import math
from collections.abc import Callable, Iterable, Sequence
from ctypes import Structure
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import mlx.core as mx

from ...contract.constants import INT32_MAX, GpuSize
from ...contract.schema import Kernel, Operand, Operands, Results, Threads, Unit
from ..selfcheck import Variant
from ..streams import StreamOrDevice
from .dialects import Dialect
from .sources import bound_inputs, buffer_name, kernel_source

# From the operands and the words of the settings to the outputs.
Plan: TypeAlias = Callable[[Operands, mx.array], Sequence[mx.array]]

LARGEST_EXTENT = 2**30
MOST_STRIDED_AXES = 9  # CUDA passes at most 10 strides, and a short input gains an axis.
_LARGEST_GRID_SIDE = 65535  # CUDA's, along y and z.


class Target(NamedTuple):
    dialect: Dialect
    group_size: int
    stream: StreamOrDevice


class Stage(NamedTuple):
    """One launch. It holds no number that a caller may change without changing a shape."""

    kernel: Kernel
    operands: Operands
    layout: Results


def is_supported(kernel: Kernel, operands: Operands, settings: Structure) -> bool:
    """Whether a call is within the limits of the GPU kernels."""
    for operand, x in kernel.present(operands):
        if x.dtype in (mx.float64, mx.complex64):
            return False
        if operand.in_place and len(x.shape) > MOST_STRIDED_AXES:
            return False
    rows, width = _extent(Stage(kernel, operands, kernel.layout(operands, settings)))
    return max(rows, width) <= LARGEST_EXTENT and kernel.work.suits_gpu(rows, width)


def stages_of(kernel: Kernel, operands: Operands, settings: Structure) -> tuple[Stage, ...]:
    """The launches of a call, the kernel's own last. The operands are specs."""
    known, stages = operands._asdict(), []
    for each in (*kernel.work.stages(operands, settings), kernel):
        own = each.Operands._make(map(known.get, each.Operands._fields))
        stages.append(Stage(each, own, each.layout(own, settings)))
        known |= _fed(each, stages[-1].layout)
    return tuple(stages)


def as_words(dialect: Dialect, numbers: Sequence[int]) -> mx.array:
    return mx.array([*numbers, *[0] * (dialect.shortest_input - len(numbers))], mx.uint32)


def make_plan(
    target: Target, variant: Variant, operands: Operands, stages: Sequence[Stage]
) -> Plan:
    """A launcher for operands of these specs, under any settings that give these stages."""
    kernel = variant.kernel
    types = dict(zip(kernel.Operands._fields, variant.input_types, strict=True))
    in_place = {operand.name for operand in kernel.inputs if operand.in_place}
    shortest, stream = target.dialect.shortest_input, target.stream
    specs = {operand.name: x for operand, x in kernel.present(operands)}
    # MLX can make inputs contiguous itself, but only all of them, and it would copy a padded view.
    own_layout = bool(in_place) or any(math.prod(x.shape) < shortest for x in specs.values())
    launches = []
    for stage in stages:
        launches.append(_launcher(target, stage, specs, types, own_layout))
        specs = specs | _fed(stage.kernel, stage.layout)

    def long_enough(x: mx.array) -> mx.array:
        return x if x.size >= shortest else mx.broadcast_to(x, (shortest, *x.shape), stream=stream)

    def bind(name: str, x: mx.array) -> mx.array:
        if not own_layout:
            return x
        return long_enough(
            x if name in in_place or x.size == 1 else mx.contiguous(x, stream=stream)
        )

    def plan(arrays: Operands, settings: mx.array) -> Sequence[mx.array]:
        bound = {name: bind(name, x) for name, x in arrays._asdict().items() if x is not None}
        for stage, launch in zip(stages[:-1], launches, strict=False):
            bound |= _fed(stage.kernel, map(long_enough, launch(bound, settings)))
        return launches[-1](bound, settings)

    return plan


def _fed(kernel: Kernel, outputs: Iterable[Any]) -> dict[str, Any]:
    return {x.feeds: y for x, y in zip(kernel.outputs, outputs, strict=True) if x.feeds}


def _launcher(
    target: Target,
    stage: Stage,
    specs: dict[str, Any],
    types: dict[str, mx.Dtype],
    own_layout: bool,
) -> Callable[[dict[str, mx.array], mx.array], Sequence[mx.array]]:
    """One launch, as a function of the bound arrays by name and the words of the settings."""
    kernel, _, layout = stage
    rows, width = _extent(stage)
    inputs = bound_inputs(kernel)

    def binding(declared: Any, x: Any) -> tuple[int, int]:
        """How many rows an entry serves, and how long it is. See Binding in launch.h."""
        if x is None:
            return 0, 0
        entries = kernel.entries(declared, x.shape, rows) if isinstance(declared, Operand) else rows
        return rows // entries, min(math.prod(x.shape) // entries, INT32_MAX)

    arrays = [(x, specs.get(x.name)) for x in inputs] + [*zip(kernel.outputs, layout, strict=True)]
    bindings = [number for pair in arrays for number in binding(*pair)]
    words = as_words(target.dialect, [rows, width, *bindings])
    # Binding an absent operand to a placeholder lets one compiled kernel serve with and without.
    placeholders = {
        x.name: _placeholder(types.get(x.name, x.dtype)) for x in inputs if x.name not in specs
    }
    input_types = tuple((placeholders | specs)[x.name].dtype for x in inputs)
    output_types = tuple(spec.dtype for spec in layout)
    program = _program(target.dialect, kernel, own_layout, input_types + output_types)
    options = {
        **_grid(rows, _threads(kernel.work.threads, width, target.group_size), target.group_size),
        "output_shapes": [spec.shape for spec in layout],
        "output_dtypes": output_types,
        "stream": target.stream,
    }

    def launch(bound: dict[str, mx.array], settings: mx.array) -> Sequence[mx.array]:
        known = placeholders | bound
        outputs: Sequence[mx.array] = program(
            inputs=[*(known[x.name] for x in inputs), words, settings], **options
        )
        return outputs

    return launch


def _extent(stage: Stage) -> tuple[int, int]:
    """The rows of a launch, and how wide each is."""
    kernel, operands, layout = stage
    if kernel.work.unit is Unit.ELEMENT:
        return 1, kernel.units(operands)
    arrays = operands._asdict() | layout._asdict()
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
def _program(
    dialect: Dialect, kernel: Kernel, own_layout: bool, types: tuple[mx.Dtype, ...]
) -> Any:
    """One for each set of `types`: on CUDA, a kernel keeps the pointer types of its first call."""
    header, body = kernel_source(kernel, dialect.prelude)
    return dialect.make_kernel(
        name=f"mlx_commit_{kernel.name}",
        input_names=[*map(buffer_name, bound_inputs(kernel)), "launch_words", "settings_words"],
        output_names=[*map(buffer_name, kernel.outputs)],
        source=body,
        header=header,
        ensure_row_contiguous=not own_layout,
    )


@cache
def _placeholder(dtype: mx.Dtype) -> mx.array:
    """Long enough for any dialect, and with the axes of any entry."""
    return mx.array([[[0] * 8]], dtype)
