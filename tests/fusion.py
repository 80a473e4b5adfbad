"""Makes ``mx.compile`` four times quicker on a Linux CPU, where g++ builds each fused expression.

Most of a build is one header of MLX's. g++ first looks for it beside the source, in MLX's cache
folder, and takes a precompiled one from there if the flags match.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
from filelock import FileLock

_HEADER = "mlx/backend/cpu/compiled_preamble.h"
_MLX_FLAGS = "-std=c++17", "-O3", "-fPIC"


def precompile_mlx_header():
    include = Path(mx.__file__).with_name("include")
    if sys.platform != "linux" or not shutil.which("g++") or not (include / _HEADER).exists():
        return
    folder = Path(tempfile.gettempdir(), f"mlx-commit-fused-{os.getuid()}-{mx.__version__}")
    folder.mkdir(mode=0o700, exist_ok=True)
    precompiled, partial = folder / f"{_HEADER}.gch", folder / "partial"
    with FileLock(folder / "lock"):
        if not precompiled.exists():
            command = ["g++", *_MLX_FLAGS, "-w", "-I", include, "-xc++-header", include / _HEADER]
            subprocess.run([*command, "-o", partial], check=True)
            precompiled.parent.mkdir(parents=True, exist_ok=True)
            partial.rename(precompiled)
    os.environ["MLX_CPU_CACHE_DIR"] = str(folder)
