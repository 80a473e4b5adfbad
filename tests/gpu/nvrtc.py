"""Compiles a kernel as `mx.fast.cuda_kernel` would, with NVRTC, which needs no GPU."""

import ctypes
import functools
import mmap
import platform
import re
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import pytest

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
_TYPES = {mx.bool_: "bool", mx.float16: "__half", mx.bfloat16: "__nv_bfloat16", mx.float32: "float"}
_DESCRIPTIONS = {"shape": "Shape", "strides": "Strides", "ndim": "int"}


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
    return ctypes.CDLL(folder / "libnvrtc.so.13")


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


def wrap(name, inputs, outputs, source, header):
    """What MLX makes of a kernel. `inputs` and `outputs` map names to dtypes."""

    def pointer(dtype):
        return _TYPES.get(dtype) or str(dtype).removeprefix("mlx.core.") + "_t"

    parameters = []
    for array, dtype in inputs.items():
        parameters.append(f"const {pointer(dtype)}* {array}")
        parameters += [
            f"const __grid_constant__ {kind} {array}_{suffix}"
            for suffix, kind in _DESCRIPTIONS.items()
            if f"{array}_{suffix}" in source
        ]
    parameters += [f"{pointer(dtype)}* {array}" for array, dtype in outputs.items()]
    return (
        '#include "mlx/backend/cuda/device/utils.cuh"\n#include <cooperative_groups.h>\n'
        f"{header}namespace mlx::core::cu {{\nnamespace cg = cooperative_groups;\n"
        f"__global__ void custom_kernel_{name}({', '.join(parameters)}) {{\n{source}\n}}\n}}\n"
    )


def compile_source(source, architecture="sm_90a"):
    nvrtc, headers, program = _library(), _mlx_headers(), ctypes.c_void_p()
    includes = ("mlx/include", "mlx/include/cccl", "nvidia/cu13/include")
    options = [
        "--device-as-default-execution-space",
        f"--gpu-architecture={architecture}",
        *(f"--include-path={_wheels() / folder}" for folder in includes),
        "--ptxas-options=--verbose",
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
