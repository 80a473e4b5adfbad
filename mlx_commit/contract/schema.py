"""The terms in which a kernel is declared.

A launch is made of *units* of work, such as the rows of a canvas or the positions of some logits.
Each operand is a sequence of equally long *entries*, and each entry serves an equal run of
consecutive units. The fallback defines what a kernel computes. Ops validate first, so a fused
kernel may assume that the shapes fit, and that no array is empty or 0-d.
"""

import math
from collections import namedtuple
from collections.abc import Callable, Sequence
from ctypes import Structure
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

import mlx.core as mx

# A kernel's own named tuples. An optional operand that is absent is None.
Operands: TypeAlias = Any
Results: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]


class Spec(NamedTuple):
    """All that a launch needs to know of an array beforehand."""

    shape: Shape
    dtype: mx.Dtype


class Extent(Enum):
    """What an operand has an entry for."""

    POSITION = auto()  # each position of the first operand
    ROW = auto()  # each batch row
    RUN = auto()  # each batch row, or one for all; with two or more axes, an entry is the last
    SHARED = auto()  # the whole launch, even under `mx.vmap`


class Unit(Enum):
    """What the units of a launch are."""

    ELEMENT = auto()  # of the first operand
    ROW = auto()  # of the batch
    POSITION = auto()  # of the first operand, whose last axis is the vocabulary or a part of it


class Threads(Enum):
    """How many GPU threads a unit gets."""

    PER_COLUMN = auto()
    PER_FOUR_COLUMNS = auto()
    SIMDGROUP = auto()
    SIMDGROUP_PER_TILE = auto()
    SIMDGROUP_PER_TWO_TILES = auto()
    THREADGROUP = auto()
    THREADGROUP_PER_PART = auto()


@dataclass(frozen=True)
class Operand:
    """An input.

    Attributes:
        dtype: The usual type. Unless it is `exact`, any float or any integer type may stand in.
        in_place: The kernel follows its strides. Other operands are made contiguous.
        length: Gives the size that an entry must have, where other shapes decide it.
        is_setting: It gives the setting of the same name a value for each row.
    """

    name: str
    dtype: mx.Dtype
    extent: Extent
    _: KW_ONLY
    optional: bool = False
    exact: bool = False
    in_place: bool = False
    length: Callable[[Operands, Any], int] | None = None
    is_setting: bool = False


def setting_by_row(name: str, dtype: mx.Dtype, exact: bool = True) -> Operand:
    """An array that may stand in for a setting. Each backend sees a row's value as the setting."""
    return Operand(name, dtype, Extent.RUN, optional=True, exact=exact, is_setting=True)


@dataclass(frozen=True)
class Output:
    """A result, with an entry for each position or for each row.

    Attributes:
        length: Gives the size of a further, last axis.
        tolerance: How far a fused kernel may be from the fallback.
        feeds: The operand that it becomes, for the kernels that a GPU runs after this one.
    """

    name: str
    dtype: mx.Dtype | Callable[[Operands, Any], mx.Dtype]
    extent: Extent
    _: KW_ONLY
    length: Callable[[Operands, Any], int] | None = None
    tolerance: float = 0
    feeds: str = ""


@dataclass(frozen=True)
class Work:
    """The shape of a kernel's work.

    Attributes:
        across: The operand or output whose last axis is a unit's width. By default, the first.
        grain: The elements of that array which repay waking a CPU thread: about 100 microseconds.
        scratch: The bytes that a CPU thread needs for each column.
        shares: The pieces that a CPU thread's work is cut into, so that none holds up the rest.
        phases: How often a CPU runs the kernel, each time after all units have finished the last.
        overwrites: On a CPU, the output takes the first operand's memory if nothing else uses it.
        suits_gpu: Whether a GPU takes this many units of this width. If not, pure MLX serves.
        stages: Gives the kernels that a GPU runs first, on the operands of the same names.
        staged: The further operands that those feed.
    """

    unit: Unit
    threads: Threads
    grain: int
    across: str | None = None
    scratch: int = 0
    shares: int = 16
    phases: int = 1
    overwrites: bool = False
    suits_gpu: Callable[[int, int], bool] = lambda units, width: True
    stages: Callable[[Operands, Any], Sequence["Kernel"]] = lambda operands, settings: ()
    staged: tuple[Operand, ...] = ()


class Mismatch(Exception):
    """A fused kernel gave another answer than it must."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function from operands and a record of settings to outputs.

    Attributes:
        settings: The numbers that it takes at run time, so that changing one compiles nothing.
            The C++ and GPU kernels get a struct of the same name.
        records_by_row: The operand that holds a whole record of settings for each row, if any.
        is_stage: Only a GPU runs it, ahead of another kernel. It has no fallback and no probes.
        backward: Gives the kernel that finds the first operand's gradient, if one suits the call.
            It takes this kernel's operands and further outputs by name, and the `cotangents` of
            the first output, which alone has a derivative.
    """

    name: str
    settings: type[Structure]
    inputs: tuple[Operand, ...]
    outputs: tuple[Output, ...]
    work: Work
    records_by_row: str | None = None
    is_stage: bool = False
    differentiable: bool = False
    backward: Callable[[Operands, Any], "Kernel | None"] = lambda operands, settings: None

    @cached_property
    def settings_by_row(self) -> list[str]:
        return [operand.name for operand in self.inputs if operand.is_setting]

    def present(self, operands: Operands) -> list[tuple[Operand, Any]]:
        return [pair for pair in zip(self.inputs, operands, strict=True) if pair[1] is not None]

    def is_empty(self, operands: Operands) -> bool:
        return operands[0] is not None and not operands[0].size

    def rows(self, operands: Operands) -> int:
        """The batch size. Where every operand may serve several rows, the most that any has."""
        if self.inputs[0].extent is not Extent.RUN:
            batch: int = operands[0].shape[0]
            return batch
        return max(self.entries(operand, x.shape, 0) for operand, x in self.present(operands))

    def positions(self, operands: Operands) -> Shape:
        shape: Shape = operands[0].shape
        return shape[:-1] if self.work.unit is Unit.POSITION else shape

    def units(self, operands: Operands) -> int:
        if self.work.unit is Unit.ROW:
            return self.rows(operands)
        return math.prod(self.positions(operands))

    @staticmethod
    def entries(operand: Operand, shape: Shape, units: int) -> int:
        match operand.extent:
            case Extent.POSITION:
                return units
            case Extent.ROW:
                return shape[0]
            case Extent.RUN:
                return math.prod(shape[:-1] or shape)
            case Extent.SHARED:
                return 1

    def layout(self, operands: Operands, settings: Structure) -> Results:
        """A `Spec` for each output. The operands may be arrays or specs."""

        def spec(output: Output) -> Spec:
            by_row = output.extent is Extent.ROW
            shape = (self.rows(operands),) if by_row else self.positions(operands)
            if output.length:
                shape += (output.length(operands, settings),)
            dtype = output.dtype
            return Spec(shape, dtype if isinstance(dtype, mx.Dtype) else dtype(operands, settings))

        return self.Results._make(map(spec, self.outputs))

    def misfit(self, operands: Operands, settings: Structure) -> str | None:
        """The name of an operand that is empty, or whose shape does not fit the others'."""
        present = self.present(operands)
        if empty := [operand.name for operand, x in present if 0 in x.shape]:
            return empty[0]
        rows, units = self.rows(operands), self.units(operands)
        for operand, x in present:
            entries = self.entries(operand, x.shape, units)
            if operand.extent is Extent.POSITION:
                positions = self.positions(operands)
                fits = x.shape[: len(positions)] == positions
            elif operand.extent is Extent.ROW:
                fits = entries == rows
            else:
                fits = rows % entries == 0 or entries == units
            if operand.length and fits:
                fits = math.prod(x.shape) == entries * operand.length(operands, settings)
            if not fits:
                return operand.name
        return None

    @cached_property
    def Operands(self) -> Any:
        names = [operand.name for operand in self.inputs]
        return namedtuple("Operands", names, defaults=[None] * len(names))

    @cached_property
    def Results(self) -> Any:
        return namedtuple("Results", [output.name for output in self.outputs])


@cache
def fields_of(record: type[Structure]) -> dict[str, type]:
    """The type of each field by name, those that it inherits included."""
    declared = (vars(base).get("_fields_", ()) for base in reversed(record.__mro__))
    return {name: kind for fields in declared for name, kind in fields}
