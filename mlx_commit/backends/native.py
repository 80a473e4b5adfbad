"""Loading the two native modules, either of which may be missing or stale."""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import mlx.core as mx


class Loaded(NamedTuple):
    module: ModuleType | None
    problem: str | None


def rebuild_command() -> str:
    return "pip install --force-reinstall --no-deps --no-build-isolation ."


@cache
def simd() -> Loaded:
    """The kernels, which work with any MLX."""
    try:
        return Loaded(import_module("mlx_commit._simd"), None)
    except ImportError as error:
        return Loaded(None, f"its kernels were not built ({error}).")


@cache
def primitive() -> Loaded:
    """The lazy primitive, which works only with the MLX that it was built for."""
    try:
        target = import_module("mlx_commit._primitive_target").MLX_VERSION
        if target != mx.__version__:
            return Loaded(None, f"it was built for MLX {target}, and this is {mx.__version__}.")
        module = import_module("mlx_commit._primitive")
    except ImportError as error:
        return Loaded(None, f"it was not built ({error}).")
    if not module.knows_mlx_arrays():
        return Loaded(None, "it was built with another version of nanobind than MLX was.")
    return Loaded(module, None)
