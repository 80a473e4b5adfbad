"""Compiles a kernel as `mx.fast.cuda_kernel` would, with NVRTC, which needs no GPU."""

import ctypes
import functools
import mmap
import pickle
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import pytest

from tests.metal_sim.toolchain import build, cached, clang, require_simulator
from tests.requirements import missing

# MLX's CUDA wheel would overwrite its CPU wheel, so beside that one it has a folder of its own.
_SEPARATE = Path(sys.prefix) / "cuda"
_INSTALL = (
    f"pip install --no-deps --target {_SEPARATE} mlx-cuda-13=={mx.__version__} "
    "'nvidia-cuda-nvrtc==13.*' 'nvidia-cuda-runtime==13.*'"
)
# MLX keeps the headers that it gives NVRTC as strings in its library. Each is found by a phrase.
_HEADERS = {
    "utils.cuh": b"struct alignas(sizeof(T) * N) AlignedVector",
    "complex.cuh": b"using complex64_t = ",
    "config.h": b"#define MAX_NDIM",
}
# What MLX's library needs in order to load. Writing a kernel's source calls none of them.
_UNUSED_LIBRARIES = (
    *("libcuda.so.1", "libcublasLt.so.13", "libcudnn.so.9"),
    *("libcufft.so.12", "libcusolver.so.12", "libnccl.so.2"),
)


class CompileError(Exception):
    pass


class Compiled(NamedTuple):
    log: str  # with the assembler's account of registers and spills
    ptx: str
    cubin: bytes


def require_nvrtc():
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        pytest.skip("MLX's CUDA wheel is for Linux")
    if _wheels() is None:
        missing(f"NVRTC and MLX's CUDA headers are not installed. Run: {_INSTALL}")


@functools.cache
def _wheels():
    needed = ("mlx/include/cccl", "nvidia/cu13/lib/libnvrtc.so.13", "nvidia/cu13/include")
    folders = (_SEPARATE, Path(sysconfig.get_path("platlib")))
    return next((f for f in folders if all((f / part).exists() for part in needed)), None)


@functools.cache
def _library():
    folder = _wheels() / "nvidia/cu13/lib"
    for builtins in folder.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)
    library = ctypes.CDLL(folder / "libnvrtc.so.13")
    library.nvrtcSetPCHHeapSize(ctypes.c_size_t(1 << 29))  # MLX's headers take 316 MB.
    return library


@functools.cache
def _mlx_headers():
    with (_wheels() / "mlx/lib/libmlx.so").open("rb") as file:
        library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    headers = {}
    for name, phrase in _HEADERS.items():
        at = library.find(phrase)
        assert at >= 0, f"this MLX has no {name} with {phrase}"
        text = library[library.rfind(b"\0", 0, at) + 1 : library.find(b"\0", at)]
        headers[f"mlx/backend/cuda/device/{name}".encode()] = text
    return headers


@functools.cache
def _precompiled_headers(architecture):
    """MLX's headers take longer to parse than most kernels take to compile."""
    return tempfile.TemporaryDirectory()


@functools.cache
def _wrapper():
    """`wrapper.cpp` linked with MLX's CUDA build, and a folder of empty libraries for it."""
    mlx, source = _wheels() / "mlx", Path(__file__).with_name("wrapper.cpp")
    program = build(
        "wrapper",
        *("-std=c++20", "-isystem", mlx / "include", "-xc++", "-", f"-L{mlx / 'lib'}", "-lmlx"),
        *(f"-Wl,-rpath,{mlx / 'lib'}", "-Wl,--allow-shlib-undefined"),
        source=source.read_text(),
    )

    def make(folder):
        folder.mkdir(exist_ok=True)
        for name in _UNUSED_LIBRARIES:
            clang("-shared", "-xc", "-", "-o", folder / name)

    return program, cached("empty-libraries", _UNUSED_LIBRARIES, make)


def wrap(name, inputs, outputs, source, header):
    """What MLX's CUDA build makes of a kernel. `inputs` and `outputs` map names to dtypes."""
    require_simulator()  # for its compiler
    program, libraries = _wrapper()
    arrays = [
        word
        for side, types in (("in", inputs), ("out", outputs))
        for array, dtype in types.items()
        for word in (side, array, str(dtype).removeprefix("mlx.core."))
    ]
    command, environment = [program, name, header, source, *arrays], {"LD_LIBRARY_PATH": libraries}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


def compile_source(source, architecture="sm_90a"):
    """Kept between runs, until the source, the wheels or this file change."""
    wheels = sorted(path.name for path in _wheels().glob("*.dist-info"))
    path = cached(
        "cuda.pickle",
        (source, architecture, wheels, Path(__file__).read_text()),
        lambda path: path.write_bytes(pickle.dumps(_compile(source, architecture))),
    )
    return pickle.loads(path.read_bytes())


def _compile(source, architecture):
    nvrtc, headers, program = _library(), _mlx_headers(), ctypes.c_void_p()
    includes = ("mlx/include", "mlx/include/cccl", "nvidia/cu13/include")
    options = [
        "--device-as-default-execution-space",
        f"--gpu-architecture={architecture}",
        *(f"--include-path={_wheels() / folder}" for folder in includes),
        "--ptxas-options=--verbose",
        "--pch",
        f"--pch-dir={_precompiled_headers(architecture).name}",
    ]

    def strings(values):
        return (ctypes.c_char_p * len(values))(*values)

    def result(kind):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer

    texts, names = strings(headers.values()), strings(headers)
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"kernel.cu", len(headers), texts, names
    )
    try:
        encoded = strings([option.encode() for option in options])
        failed = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
        log = result("ProgramLog").value.decode()
        if failed or re.search(r"\bwarning\b", log):
            raise CompileError(log)
        return Compiled(log, result("PTX").value.decode(), result("CUBIN").raw)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
