"""The stand-in for `mx.fast.metal_kernel`."""

import contextlib
import ctypes
import math
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx

from tests.metal_sim.buffers import Layout, input_buffers, output_buffer, same_values
from tests.metal_sim.errors import KernelError
from tests.metal_sim.modes import MODES
from tests.metal_sim.primitive import load_primitive
from tests.metal_sim.program import load_program

MAX_THREADS_PER_GROUP = 256

# Taken now, since a test may put the simulator in its place.
_mlx_metal_kernel = mx.fast.metal_kernel
_pool = ThreadPoolExecutor(len(MODES))


class Simulator:
    """Runs every launch in each of `modes`, whose outputs must agree.

    `launches` holds the name of each kernel that has been evaluated, in order, and `sources` each
    distinct source that MLX has generated. With `linted`, each is linted at the call.
    """

    def __init__(self, modes=("sanitize", "race"), linted=True):
        if not modes or not set(modes) <= set(MODES):
            raise ValueError(f"modes must be some of {tuple(MODES)}, not {modes!r}")
        self.modes = tuple(modes)
        self.linted = linted
        self.launches = []
        self.sources = set()

    def metal_kernel(self, *arguments, **options):
        """Takes what `mx.fast.metal_kernel` takes, and returns a kernel that is called alike."""
        return _Kernel(self, *arguments, **options)

    def run(self, program, mode, grid, threadgroup, buffers):
        """One launch in one mode. Gives the bytes of each output."""
        return program.run(mode, grid, threadgroup, buffers)


class _Kernel:
    def __init__(
        self,
        simulator,
        name,
        input_names,
        output_names,
        source,
        header="",
        ensure_row_contiguous=True,
        atomic_outputs=False,
        compile_options=None,
    ):
        self._simulator = simulator
        self._name = name
        self._input_names = list(input_names)
        self._output_names = list(output_names)
        self._ensure_row_contiguous = ensure_row_contiguous
        self._mlx_kernel = _mlx_metal_kernel(
            name,
            input_names,
            output_names,
            source,
            header,
            ensure_row_contiguous,
            atomic_outputs,
            compile_options,
        )

    def __call__(self, *, inputs, stream=None, **launch):
        inputs = [value if isinstance(value, mx.array) else mx.array(value) for value in inputs]
        source = self._generate_source(inputs, launch)
        self._simulator.sources.add(source)
        grid, threadgroup = tuple(launch["grid"]), tuple(launch["threadgroup"])
        with self._named_errors():
            _check_dispatch(grid, threadgroup)
            program = load_program(source, self._simulator.linted)

        # `run` must not hold the input arrays: they may be a transformation's placeholders.
        input_types = [(array.shape, array.dtype) for array in inputs]
        shapes, dtypes = list(launch["output_shapes"]), list(launch["output_dtypes"])
        outputs = {
            name: output_buffer(shape, dtype, launch.get("init_value"))
            for name, shape, dtype in zip(self._output_names, shapes, dtypes, strict=True)
        }

        def run(layouts, addresses):
            self._simulator.launches.append(self._name)
            buffers = program.bound(self._bind_inputs(input_types, layouts) | outputs)
            with self._named_errors():
                results = self._run_modes(program, grid, threadgroup, buffers, dtypes)
            for address, result in zip(addresses, results, strict=True):
                ctypes.memmove(address, result, len(result))

        return load_primitive().defer(run, inputs, shapes, dtypes, stream)

    def _generate_source(self, inputs, launch):
        """Without Metal, MLX still writes a kernel's source if the call is being exported."""
        records = []
        mx.export_function(
            records.append, lambda *arrays: self._mlx_kernel(inputs=list(arrays), **launch), inputs
        )
        kernel = next(record for record in records if record.get("name") == "CustomKernel")
        return kernel["arguments"][1]

    def _bind_inputs(self, input_types, layouts):
        buffers = {}
        for name, types, layout in zip(self._input_names, input_types, layouts, strict=True):
            data, descriptions = input_buffers(
                name, *types, Layout(*layout), self._ensure_row_contiguous
            )
            # An input may itself be called `x_shape`.
            buffers = descriptions | buffers | {name: data}
        return buffers

    def _run_modes(self, program, grid, threadgroup, buffers, dtypes):
        modes = self._simulator.modes
        first, *others = _pool.map(
            lambda mode: self._simulator.run(program, mode, grid, threadgroup, buffers), modes
        )
        for mode, other in zip(modes[1:], others, strict=True):
            for name, a, b, dtype in zip(self._output_names, first, other, dtypes, strict=True):
                if not same_values(a, b, dtype):
                    raise KernelError(
                        f"`{name}` differs between modes {modes[0]} and {mode}: it depends on the"
                        " order of threads or on uninitialised memory"
                    )
        return first

    @contextlib.contextmanager
    def _named_errors(self):
        try:
            yield
        except KernelError as error:
            raise KernelError(f"[{self._name}] {error}") from None


def _check_dispatch(grid, threadgroup):
    if min(*grid, *threadgroup) < 1:
        raise KernelError(f"empty dispatch: grid {grid}, threadgroup {threadgroup}")
    if (threads := math.prod(threadgroup)) > MAX_THREADS_PER_GROUP:
        raise KernelError(f"{threads} threads per group, of at most {MAX_THREADS_PER_GROUP}")
