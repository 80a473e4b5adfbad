"""A GPU backend that notes what it compiles and probes, and gets its answers from the CPU kernels.

It costs no compiler's time, so whole programs can run on it.
"""

import dataclasses
from contextlib import contextmanager
from unittest import mock

import mlx.core as mx

from mlx_commit import use_backend
from mlx_commit.backends import selfcheck
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.gpu import METAL, GpuBackend
from mlx_commit.backends.gpu.plans import is_supported


class StandIn(GpuBackend):
    """`first_uses` lists each library and each first-use check, as a GPU would come to them."""

    def __init__(self):
        dialect = dataclasses.replace(METAL, is_available=lambda: True, make_kernel=self._kernel)
        super().__init__(dialect, mx.cpu)
        self.first_uses, self._libraries = [], set()

    def launch(self, kernel, operands, settings, stream, forced):
        if not is_supported(kernel, operands, settings):
            return None
        super().launch(kernel, operands, settings, stream, forced)
        return BACKENDS["cpu"].launch(kernel, operands, settings, stream, forced)

    def trace(self, function, shape, forced):
        return function  # `mx.compile` would call a C++ compiler.

    def _kernel(self, name, **_):
        def launch(*, inputs, output_shapes, output_dtypes, **_):
            library = name, *(x.dtype for x in inputs), *output_dtypes
            if library not in self._libraries:
                self._libraries.add(library)
                self.first_uses.append(name)
            return list(map(mx.zeros, output_shapes, output_dtypes))

        return launch

    def _find_fault(self, variant, group_size):
        def only_launch(launch, variant, _):
            for call in selfcheck.probes(variant):
                launch(*call)

        self.first_uses.append(f"the check of {variant.kernel.name}")
        with mock.patch.object(selfcheck, "find_fault", only_launch):
            return super()._find_fault(variant, group_size)


@contextmanager
def stand_in_gpu():
    with mx.stream(mx.cpu), mock.patch.dict(BACKENDS, metal=StandIn()), use_backend("metal"):
        yield BACKENDS["metal"]
