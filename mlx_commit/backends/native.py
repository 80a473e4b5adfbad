"""Loading the two native modules, either of which may be missing or stale, and mending them."""

import json
import re
import shlex
import string
import sys
from collections.abc import Hashable
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import mlx.core as mx

MLX_VERSION: str = mx.__version__  # type: ignore[attr-defined]

_LINUX_BACKENDS = {"mlx-cpu": "[cpu]", "mlx-cuda-12": "[cuda12]", "mlx-cuda-13": "[cuda13]"}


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


def signature(inputs: tuple[Any, ...]) -> Hashable:
    """A key for these inputs' shapes and dtypes. The native one takes a fifth of the time."""
    if module := primitive().module:
        key: bytes = module.signature(inputs)
        return key
    return tuple([(x.shape, x.dtype) if isinstance(x, mx.array) else x is None for x in inputs])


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


def remedy() -> str:
    """How to get native modules that match this MLX. Where a command can, it ends the text."""
    if command := _rebuild_command():
        return f"To rebuild, run: {command}"
    how = (
        f"MLX_COMMIT_BUILD_FOR={MLX_VERSION}"
        if _is_release(MLX_VERSION)
        else "--no-build-isolation"
    )
    advice = f"This install has no source to rebuild. Install mlx-commit from source with {how}"
    target = built_for()
    if target is None or target == MLX_VERSION or not _is_release(target):
        return f"{advice}."
    extra = next((extra for name, extra in _LINUX_BACKENDS.items() if _record(name, "RECORD")), "")
    command = shlex.join([*_installer()[0], f"mlx{extra}=={target}"])
    return f"{advice}, or to go back to MLX {target}, run: {command}"


def _rebuild_command() -> str | None:
    """The shell command that builds this install again for this MLX, if its source is known."""
    if (source := _source()) is None:
        return None
    install, afresh = _installer()
    words = [*install, *afresh, "--no-deps", *source]
    if _is_release(MLX_VERSION):
        return f"MLX_COMMIT_BUILD_FOR={MLX_VERSION} {shlex.join(words)}"
    # An isolated build cannot fetch an MLX that the user built.
    tools = shlex.join([*install, "scikit-build-core", "nanobind", "cmake"])
    return f"{tools} && {shlex.join([*words, '--no-build-isolation'])}"


def _is_release(version: str) -> bool:
    return re.fullmatch(r"\d+\.\d+\.\d+", version) is not None


def _installer() -> tuple[list[str], list[str]]:
    """The command that installed the package, and its flags to ignore what it has built before."""
    if _record("mlx-commit", "INSTALLER").strip() == "uv":
        return ["uv", "pip", "install", "--python", sys.executable], ["--reinstall", "--no-cache"]
    return [sys.executable, "-m", "pip", "install"], ["--force-reinstall", "--no-cache-dir"]


def _source() -> list[str] | None:
    """The arguments that install from the same source, which PEP 610 has installers record."""
    origin = json.loads(_record("mlx-commit", "direct_url.json") or "{}")
    if "url" not in origin:
        return None
    url = origin["url"]
    parts = urlsplit(url)
    path = Path(unquote(parts.path))
    if path.suffix == ".whl" or (parts.scheme == "file" and not path.exists()):
        return None
    if origin.get("dir_info", {}).get("editable"):
        return ["--editable", str(path)]
    url = quote(url, safe=string.punctuation)  # pip records a git URL's spaces as they are.
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if "subdirectory" in origin:
        url += f"#subdirectory={origin['subdirectory']}"
    return [f"mlx-commit @ {url}"]


def _record(distribution: str, name: str) -> str:
    """A file of an installed distribution's metadata, or nothing."""
    from importlib import metadata  # Slow to import, and needed only when something is wrong.

    found = next(iter(metadata.distributions(name=distribution)), None)
    return (found and found.read_text(name)) or ""
