"""One source that MLX generated, which is built for a mode when first run in it."""

import functools

from tests.metal_sim.errors import KernelError
from tests.metal_sim.lint import lint
from tests.metal_sim.modes import MODES
from tests.metal_sim.toolchain import digest
from tests.metal_sim.translate import buffer_names, check_pointer_casts, translate
from tests.metal_sim.worker import Worker

MAX_BUFFERS = 31

_WORKERS = {name: Worker(mode) for name, mode in MODES.items()}


class Program:
    def __init__(self, source, linted):
        if not source.isascii():
            raise KernelError("the source is not ASCII")
        self.source = source
        self.name = digest(source)
        translated = translate(source)
        self._buffer_names = buffer_names(source)
        if len(self._buffer_names) > MAX_BUFFERS:
            raise KernelError(f"{len(self._buffer_names)} buffers, of at most {MAX_BUFFERS}")
        if linted:
            lint(translated)
        self.text = check_pointer_casts(translated)
        self._libraries = {}

    def bound(self, buffers):
        """Of the named buffers, those in the signature, in its order."""
        return {name: buffers[name] for name in self._buffer_names}

    def run(self, mode, grid, threadgroup, buffers):
        """The bytes of each output."""
        if mode not in self._libraries:
            self._libraries[mode] = MODES[mode].build_kernel(self.text)
        return _WORKERS[mode].run(self._libraries[mode], grid, threadgroup, buffers)


load_program = functools.cache(Program)
