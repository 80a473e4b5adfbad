"""The two GPU languages, and a kernel's source in either."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

KERNEL_FOLDER = Path(__file__).resolve().parents[2] / "kernels"
_BODIES = KERNEL_FOLDER / "bodies"
_INCLUDE = re.compile(r'#include "(.+)"')


@dataclass(frozen=True)
class Dialect:
    name: str
    prelude: str
    is_available: Callable[[], bool]
    make_kernel: Callable[..., Any]


METAL = Dialect("Metal", "prelude_metal.h", mx.metal.is_available, mx.fast.metal_kernel)
CUDA = Dialect("CUDA", "prelude_cuda.h", mx.cuda.is_available, mx.fast.cuda_kernel)


@cache
def kernel_source(name: str, prelude: str) -> tuple[str, str]:
    """The header and the body, each file once.

    A file under ``bodies`` holds statements, and goes where it is included. Any other goes to the
    header, inside a namespace that keeps its names apart from MLX's.
    """
    header: list[str] = []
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
    add(_BODIES / f"{name}.h")
    return "\n".join(["namespace mc {", *header, "}", ""]), "\n".join(body)
