"""Loading the two native modules, either of which may be missing or stale."""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import mlx.core as mx

MLX_VERSION: str = mx.__version__  # type: ignore[attr-defined]


class Loaded(NamedTuple):
    module: ModuleType | None
    problem: str | None


@cache
def simd() -> Loaded:
    """The kernels, which work with any MLX."""
    return _load(
        "_simd", "its kernels were not built, which takes a C++20 compiler and Python's headers."
    )


@cache
def primitive() -> Loaded:
    """The lazy primitive, which works only with the MLX that it was built for."""
    target = built_for()
    if target is None:
        return Loaded(None, "it was not built.")
    if target != MLX_VERSION:
        return Loaded(None, f"it was built for MLX {target}, and this is {MLX_VERSION}.")
    loaded = _load("_primitive", f"it did not compile against MLX {target}.")
    if loaded.module and not loaded.module.knows_mlx_arrays():
        return Loaded(None, "it was built with another version of nanobind than MLX was.")
    return loaded


def built_for() -> str | None:
    """The MLX version that the build saw, if it got that far."""
    module = _load("_primitive_target", "").module
    return module.MLX_VERSION if module else None


def _load(name: str, if_absent: str) -> Loaded:
    try:
        return Loaded(import_module(f"mlx_commit.{name}"), None)
    except ModuleNotFoundError:
        return Loaded(None, if_absent)
    except ImportError as error:
        return Loaded(None, f"{name} cannot be loaded ({error}).")
