"""Finds clang, and caches what it builds."""

import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import pytest
from filelock import FileLock

from tests.metal_sim.errors import KernelError
from tests.requirements import missing

ROOT = Path(__file__).parent
MLX_ROOT = Path(mx.__file__).parent
OLDEST_CLANG = 19


def require_simulator():
    """Skip the test unless the simulator can run here."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        pytest.skip("the Metal simulator needs Linux on x86-64 or AArch64")
    if _find_clang() is None:
        missing(f"clang++ {OLDEST_CLANG} or newer, with its sanitizer runtime, is not installed")


@functools.cache
def _find_clang():
    names = [f"clang++-{version}" for version in range(OLDEST_CLANG, OLDEST_CLANG + 12)]
    paths = filter(None, map(shutil.which, [*names, "clang++"]))
    return next(filter(_links_sanitizers, paths), None)


def _links_sanitizers(path):
    probe = f"static_assert(__clang_major__ >= {OLDEST_CLANG}); int main() {{}}"
    with tempfile.TemporaryDirectory() as folder:
        command = [path, "-fsanitize=address,undefined", "-xc++", "-", "-o", f"{folder}/probe"]
        return subprocess.run(command, input=probe.encode(), capture_output=True).returncode == 0


@functools.cache
def llvm_tool(name):
    """The program of this name that matches clang. Skips the test if there is none."""
    path = Path(clang(f"-print-prog-name={name}").strip()).resolve()
    if path.parent != Path(_find_clang()).resolve().parent:
        missing(f"the {name} of {_find_clang()} is not installed")
    return path


def clang(*arguments, source=""):
    """Run clang with `source` as its standard input, and return its standard output."""
    command = [_find_clang(), "-fno-color-diagnostics", *map(str, arguments)]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    if result.returncode:
        raise KernelError(f"does not compile:\n{result.stderr}")
    return result.stdout


@functools.cache
def _cache_folder():
    """A folder of its own for each compiler, MLX and version of the simulator."""
    sources = sorted(
        path
        for path in ROOT.rglob("*")
        if path.is_file() and path.suffix != ".pyc" and not path.name.startswith("test_")
    )
    identity = [clang("--version"), ROOT, MLX_ROOT, mx.__version__, sys.version]
    parent = Path(tempfile.gettempdir()) / f"metal-sim-{os.getuid()}"
    parent.mkdir(mode=0o700, exist_ok=True)
    folder = parent / digest([*identity, *(path.read_bytes() for path in sources)])
    folder.mkdir(exist_ok=True)
    return folder


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def cached(name, key, make):
    """The file that `make(path)` writes, made once for `key` among all threads and processes."""
    path = _cache_folder() / f"{digest(key)}-{name}"
    if not path.exists():
        with FileLock(f"{path}.lock"):
            if not path.exists():
                partial = path.with_name(f"{path.name}.partial")
                make(partial)
                partial.rename(path)
    return path


def build(name, *arguments, source=""):
    """The cached output file of a clang command."""
    return cached(
        name, (arguments, source), lambda path: clang(*arguments, "-o", path, source=source)
    )


def with_prelude(language, flags):
    """Arguments that compile standard input after the prelude, which is precompiled."""
    flags = [
        *flags,
        *("-nostdinc", "-isystem", ROOT / "shim", "-isystem", MLX_ROOT / "include"),
        *("-Wno-unknown-attributes", "-ferror-limit=5"),
    ]
    prelude = build(
        "prelude.pch",
        *flags,
        *("-c", "-Xclang", "-emit-pch", "-fpch-instantiate-templates"),
        *("-x", language, ROOT / "shim" / "prelude.h"),
    )
    # The cache folder already depends on the headers' contents, so their dates do not matter.
    return [*flags, "-include-pch", prelude, "-Xclang", "-fno-validate-pch", "-x", language, "-"]
