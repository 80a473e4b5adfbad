"""The launches that a dialect would be asked for, with nothing compiled or run."""

import dataclasses
from typing import NamedTuple

import mlx.core as mx

from mlx_commit.backends.gpu.plans import Target, make_plan, stages_of
from mlx_commit.backends.selfcheck import probe_calls, variant_of


class Launch(NamedTuple):
    name: str
    inputs: dict[str, mx.Dtype]
    outputs: dict[str, mx.Dtype]
    source: str
    header: str
    grid: tuple[int, int, int]
    threadgroup: tuple[int, int, int]


def launches(dialect, kernel, arrays, settings, group_size=256):
    recorded = []

    def make_kernel(name, input_names, output_names, source, header, ensure_row_contiguous):
        def call(*, inputs, output_shapes, output_dtypes, grid, threadgroup, stream):
            input_types = dict(zip(input_names, (x.dtype for x in inputs), strict=True))
            output_types = dict(zip(output_names, output_dtypes, strict=True))
            recorded.append(
                Launch(name, input_types, output_types, source, header, grid, threadgroup)
            )
            return list(map(mx.zeros, output_shapes, output_dtypes))

        return call

    recorder = dataclasses.replace(dialect, make_kernel=make_kernel)
    variant = variant_of(kernel, arrays, settings)
    stages = stages_of(kernel, arrays, settings)
    plan = make_plan(Target(recorder, group_size, mx.cpu), variant, arrays, stages)
    plan(arrays, mx.zeros(8, mx.uint32))
    return recorded


def retyped_probes(kernel, floats, integers):
    """Every probe of a kernel, with these types wherever an operand may have them."""

    def retyped(operand, x):
        if x is None or operand.exact or x.dtype == mx.bool_:
            return x
        return x.astype(floats if mx.issubdtype(x.dtype, mx.floating) else integers)

    for operands, settings in probe_calls(kernel, [x.dtype for x in kernel.inputs]):
        yield kernel.Operands._make(map(retyped, kernel.inputs, operands)), settings
