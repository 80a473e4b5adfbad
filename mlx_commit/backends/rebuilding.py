"""The advice, for each kind of install, on how to get native modules that match this MLX."""

import json
import re
import shlex
import string
import sys
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from .native import MLX_VERSION, built_for

_LINUX_BACKENDS = {"mlx-cpu": "[cpu]", "mlx-cuda-12": "[cuda12]", "mlx-cuda-13": "[cuda13]"}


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
        url = url.replace("file:///", "file://localhost/")  # pip 23.2 needs a host.
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if "subdirectory" in origin:
        url += f"#subdirectory={origin['subdirectory']}"
    return [f"mlx-commit @ {url}"]


def _record(distribution: str, name: str) -> str:
    """A file of an installed distribution's metadata, or nothing."""
    from importlib import metadata  # Slow to import, and needed only when something is wrong.

    found = next(iter(metadata.distributions(name=distribution)), None)
    return (found and found.read_text(name)) or ""
