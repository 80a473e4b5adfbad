"""The C++ that follows from the declarations. `make generate` rewrites `csrc/simd/contract.h`."""

from collections.abc import Iterable, Iterator
from ctypes import Structure, c_float, c_int32
from enum import IntEnum

from . import KERNELS
from .constants import GpuSize, Ranking, Reason, Size
from .schema import Kernel, fields_of

_SCALARS: dict[type, str] = {c_float: "float", c_int32: "int"}


def _camel(name: str) -> str:
    return name.title().replace("_", "")


def _enumerations(kinds: Iterable[type[IntEnum]]) -> Iterator[str]:
    for kind in kinds:
        values = ", ".join(f"k{_camel(name)} = {x.value}" for name, x in kind.__members__.items())
        yield f"enum {{ {values} }};"


def _with_parts(record: type[Structure]) -> Iterator[type[Structure]]:
    """The records inside a record come before it."""
    yield from (kind for kind in fields_of(record).values() if issubclass(kind, Structure))
    yield record


def _records() -> Iterator[str]:
    for record in dict.fromkeys(x for y in KERNELS.values() for x in _with_parts(y.settings)):
        fields = fields_of(record).items()
        members = (f"{_SCALARS.get(kind, kind.__name__)} {name};" for name, kind in fields)
        yield f"struct {record.__name__} {{ {' '.join(members)} }};"


def gpu_records() -> list[str]:
    return [*_enumerations([Reason, Ranking, Size, GpuSize]), *_records()]


def _cpu_call(kernel: Kernel) -> Iterator[str]:
    """A struct that holds a task's arrays by name."""
    call, record = f"{_camel(kernel.name)}Call", kernel.settings.__name__
    yield f"struct {call} : Task {{"
    for slot, x in enumerate(kernel.inputs):
        yield f"  const Operand {x.name}{{inputs[{slot}], k{_camel(x.extent.name)}, units}};"
    for slot, y in enumerate(kernel.outputs):
        yield f"  const Operand {y.name}{{outputs[{slot}], kPosition, units}};"
    yield f"  {record} settings(int64_t unit) const {{"
    source = "record"
    if records := kernel.records_by_row:
        source = f"{records} ? {records}.at<uint32_t>(unit) : record"
    yield f"    auto settings = load<{record}>({source});"
    yield from (f"    {name}.apply_to(settings.{name}, unit);" for name in kernel.settings_by_row)
    yield from ("    return settings;", "  }", "};", f"void {kernel.name}(const {call}& call);", "")


def _cpu_table_entry(kernel: Kernel) -> str:
    work, names = kernel.work, [*kernel.Operands._fields, *kernel.Results._fields]
    fields = {
        "name": f'"{kernel.name}"',
        "run": f"[](const Task& task) {{ {kernel.name}({{task}}); }}",
        "unit": f"Unit::k{_camel(work.unit.name)}",
        "across": names.index(work.across) if work.across else 0,
        "in_place": bin(sum(x.in_place << slot for slot, x in enumerate(kernel.inputs))),
        "grain": work.grain,
        "scratch": work.scratch,
        "shares": work.shares,
        "phases": work.phases,
        "overwrites": str(work.overwrites).lower(),
    }
    return "  {" + ", ".join(f".{name} = {value}" for name, value in fields.items()) + "}, \\"


def cpu_header() -> str:
    return "\n".join(
        [
            "// Written by `make generate` from mlx_commit/contract/. Do not edit.",
            "// clang-format off",
            '#pragma once\n\n#include "values.h"\n\nnamespace mlx_commit::MLX_COMMIT_ISA {\n',
            *_enumerations([Reason, Ranking, Size]),
            *_records(),
            "",
            *(line for kernel in KERNELS.values() for line in _cpu_call(kernel)),
            "#define MLX_COMMIT_KERNELS \\",
            *map(_cpu_table_entry, KERNELS.values()),
            "\n}  // namespace mlx_commit::MLX_COMMIT_ISA\n",
        ]
    )
