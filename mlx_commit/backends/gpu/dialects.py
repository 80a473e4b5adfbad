"""The two GPU languages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx


@dataclass(frozen=True)
class Dialect:
    """An input of fewer than `shortest_input` elements would be bound in another address space,
    which makes another kernel."""

    name: str
    prelude: str
    is_available: Callable[[], bool]
    make_kernel: Callable[..., Any]
    shortest_input: int


METAL = Dialect("Metal", "prelude_metal.h", mx.metal.is_available, mx.fast.metal_kernel, 8)
CUDA = Dialect("CUDA", "prelude_cuda.h", mx.cuda.is_available, mx.fast.cuda_kernel, 1)
