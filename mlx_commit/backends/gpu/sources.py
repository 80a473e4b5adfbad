"""A kernel's source: its files under `kernels/`, behind an opening made from its declaration.

The opening gives the body these names:

- `launch`, `at` and `settings`: the size of the launch, the thread's place, and the settings of
  its unit.
- Each operand and output, as a pointer to the entry that serves the unit. An optional operand is
  an `mc::Optional`, and one that is read in place is an `mc::Strided`.
- `NAME_length`, the number of values in such an entry.
"""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ...contract.codegen import gpu_records
from ...contract.schema import Extent, Kernel, Operand, Output

KERNEL_FOLDER = Path(__file__).resolve().parents[2] / "kernels"
_BODIES = KERNEL_FOLDER / "bodies"
_INCLUDE = re.compile(r'#include "(.+)"')


def bound_inputs(kernel: Kernel) -> tuple[Operand, ...]:
    return (*kernel.inputs, *kernel.work.staged)


def buffer_name(array: Operand | Output) -> str:
    return f"{array.name}_data"


@cache
def kernel_source(kernel: Kernel, prelude: str) -> tuple[str, str]:
    """The header and the body, each file once.

    A file under ``bodies`` holds statements, and goes where it is included. Any other goes to the
    header, inside a namespace that keeps its names apart from MLX's.
    """
    header = gpu_records()
    body: list[str] = []
    seen: set[Path] = set()

    def add(path: Path) -> None:
        seen.add(path)
        for line in path.read_text(encoding="ascii").splitlines():
            # MLX copies the source on every call, and looks for names in its comments too.
            code = line.partition("//")[0].strip()
            if include := _INCLUDE.fullmatch(code):
                if (included := (path.parent / include[1]).resolve()) not in seen:
                    add(included)
            elif code:
                (body if path.parent == _BODIES else header).append(code)

    add(KERNEL_FOLDER / prelude)
    add(_BODIES / "open_launch.h")
    start = len(body)
    add(_BODIES / f"{kernel.name}.h")
    body[start:start] = _opening(kernel, set(re.findall(r"\w+", " ".join(body[start:]))))
    return "\n".join(["namespace mc {", *header, "}", ""]), "\n".join(body)


def _opening(kernel: Kernel, names_used: set[str]) -> Iterator[str]:
    """An unused variable would draw a warning, so each comes only if the body names it."""
    if "settings" in names_used:
        names_used.update(kernel.settings_by_row)
        if kernel.records_by_row:
            names_used.add(kernel.records_by_row)
    arrays: list[Operand | Output] = [*bound_inputs(kernel), *kernel.outputs]
    for slot, array in enumerate(arrays):
        binding = f"mc::binding(launch_words, {slot})"
        if array.name in names_used:
            yield f"const auto {array.name} = {_entry(array, binding)};"
        if f"{array.name}_length" in names_used:
            yield f"const int {array.name}_length = {binding}.length;"

    if "settings" in names_used:
        words = "settings_words"
        if records := kernel.records_by_row:
            words = f"{records}.given ? {records}.values : {words}"
        yield f"auto settings = mc::read_record<mc::{kernel.settings.__name__}>({words});"
        for name in kernel.settings_by_row:
            yield f"settings.{name} = mc::by_row({name}, settings.{name});"


def _entry(array: Operand | Output, binding: str) -> str:
    data = buffer_name(array)
    if isinstance(array, Operand) and array.in_place:
        # The axes that an entry spans.
        axes = 1 if array.extent is Extent.POSITION else 2
        layout = f"&{data}_shape[0], &{data}_strides[0], {data}_ndim"
        return f"mc::strided({data}, {binding}, at.row, {layout}, {axes})"
    kind = "optional" if isinstance(array, Operand) and array.optional else "entry"
    return f"mc::{kind}({data}, {binding}, at.row)"
