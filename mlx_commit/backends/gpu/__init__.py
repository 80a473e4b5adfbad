"""The Metal and CUDA backends: one set of kernels and one launcher, behind two preludes."""

from .backend import THREADGROUP_SIZES, GpuBackend
from .dialects import CUDA, METAL, Dialect

__all__ = ["CUDA", "METAL", "THREADGROUP_SIZES", "Dialect", "GpuBackend"]
