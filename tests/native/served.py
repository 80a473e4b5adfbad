"""The cpu backend with its kernels in ``server.cpp``, built in one of two ways.

``neon`` is cross-compiled for AArch64 and runs under qemu-user. ``wide`` has the 16 lanes of
AVX-512 in portable instructions, and runs under ASan and UBSan.
"""

import atexit
import functools
import hashlib
import math
import os
import platform
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from filelock import FileLock

from mlx_commit.backends.cpu import CpuBackend
from mlx_commit.backends.signatures import TYPES
from tests.requirements import missing, require_program

BUILDS = ("neon", "wide")

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[1]
_SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


class ServedBackend(CpuBackend):
    def __init__(self, command):
        super().__init__(lazy=False)
        self._lock = threading.Lock()
        # ASan refuses to start behind a preloaded library, such as the Makefile's OpenBLAS.
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._server = subprocess.Popen(command, env=environment, **pipes)
        self.instruction_set = self._server.stdout.readline().decode().strip()
        atexit.register(self._server.communicate)

    def compute(self, kernel, inputs, settings, stream):
        layout = kernel.layout(inputs, settings)
        request = [_text(kernel.name.encode()), _text(bytes(settings)), _numbers(len(inputs))]
        for x in inputs:
            request += [_numbers(0)] if x is None else [_header(x.shape, x.dtype), _contents(x)]
        request += [_numbers(len(layout)), *(_header(*output) for output in layout)]
        with self._lock:
            self._server.stdin.writelines(request)
            self._server.stdin.flush()
            return [self._receive(*output) for output in layout]

    def _receive(self, shape, dtype):
        size = math.prod(shape) * dtype.size
        reply = self._server.stdout.read(size)
        assert len(reply) == size, "The kernel crashed. Its report is on standard error."
        return mx.array(np.frombuffer(reply, np.uint8)).view(dtype).reshape(shape)


def _numbers(*values):
    return struct.pack(f"<{len(values)}q", *values)


def _text(content):
    return _numbers(len(content)) + content


def _header(shape, dtype):
    return _numbers(len(shape), TYPES.index(dtype), *shape)


def _contents(x):
    return np.asarray(x.view(mx.uint16) if x.dtype == mx.bfloat16 else x).tobytes()


@functools.cache
def served_backend(build):
    if build == "wide":
        # Optimised, or with its inlining forced, it would take longer to build than to test.
        flags = f"-O0 -Dalways_inline= -DMLX_COMMIT_LANES=16 {_SANITIZERS}"
        options = f"-DCMAKE_CXX_COMPILER={_sanitizing_compiler()}", f"-DCMAKE_CXX_FLAGS={flags}"
        return ServedBackend([_compile(*options)])

    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("NEON is cross-compiled only on x86-64 Linux")
    emulator = require_program("qemu-aarch64", "qemu-aarch64-static")
    server = _compile(
        f"-DCMAKE_CXX_COMPILER={require_program('aarch64-linux-gnu-g++')}",
        *("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"),
        *("-DCMAKE_CXX_FLAGS=-O1", "-DCMAKE_EXE_LINKER_FLAGS=-static"),
    )
    backend = ServedBackend([emulator, server])
    assert backend.instruction_set == "neon"
    return backend


def _sanitizing_compiler():
    compiler = require_program("clang++-19", "c++")  # GCC takes twice as long.
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler, *_SANITIZERS.split(), "-x", "c++", "-"]
        probe = subprocess.run(command, input=b"int main() {}", cwd=folder, capture_output=True)
    if probe.returncode:
        missing(f"the sanitizer runtime of {compiler} is not installed")
    return compiler


def _compile(*options):
    """The server, from a folder that is named after everything it is built from."""
    cmake = require_program("cmake")
    sources = [*(_ROOT / "csrc").rglob("*.*"), _HERE / "server.cpp", _HERE / "CMakeLists.txt"]
    recipe = repr((_ROOT, options)).encode() + b"".join(map(Path.read_bytes, sorted(sources)))
    folder = Path(
        tempfile.gettempdir(), f"mlx-commit-server-{hashlib.sha256(recipe).hexdigest():.16}"
    )
    with FileLock(f"{folder}.lock"):
        if not (folder / "server").exists():
            subprocess.run([cmake, "-S", _HERE, "-B", folder, *options], check=True)
            subprocess.run([cmake, "--build", folder, "--parallel", "2"], check=True)
    return folder / "server"
