"""scikit-build-core, with the isolated build aimed at the MLX that the package will run under.

The native primitive works with one MLX release only, and isolation alone would pick the newest.
"""

import os
import re
import site
import sysconfig
from collections.abc import Mapping
from importlib import metadata

from scikit_build_core import build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

VARIABLE = "MLX_COMMIT_BUILD_FOR"
OLDEST_MLX = (0, 32, 3)

# Two modules share `mx.array` only if their nanobinds have the same internals.
NANOBIND = "nanobind>=3.1,<3.2"

Settings = Mapping[str, str | list[str]] | None


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *native_requirements()]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *native_requirements()]


def native_requirements() -> list[str]:
    version = os.environ.get(VARIABLE)
    if version and not _is_supported_release(version):
        raise SystemExit(f"{VARIABLE} must be an MLX release from 0.32.3 on, not {version!r}.")
    version = version or _installed_release()
    pin = f"=={version}" if version else ""
    # Every Linux backend has the same headers, and the CPU one is by far the smallest.
    return [
        f"mlx{pin}; sys_platform == 'darwin'",
        f"mlx[cpu]{pin}; sys_platform == 'linux'",
        NANOBIND,
    ]


def _installed_release() -> str | None:
    """pip builds with the target's own interpreter, whose folders are hidden but still known."""
    folders = [sysconfig.get_path("platlib")]
    if site.ENABLE_USER_SITE:
        folders.insert(0, site.getusersitepackages())
    found = next(iter(metadata.distributions(name="mlx", path=folders)), None)
    return found.version if found and _is_supported_release(found.version) else None


def _is_supported_release(version: str) -> bool:
    match = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", version)
    return match is not None and tuple(map(int, match.groups())) >= OLDEST_MLX
