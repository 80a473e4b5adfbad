"""CUDA, without a GPU: every kernel compiles, and the hot one compiles to what it should."""

import re
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit.backends import selfcheck
from mlx_commit.backends.gpu import CUDA
from mlx_commit.backends.gpu.sources import KERNEL_FOLDER
from mlx_commit.contract import KERNELS
from tests.gpu import nvrtc
from tests.gpu.recording import launches, retyped_probes
from tests.gpu.simulated import simulated_backend
from tests.metal_sim import require_simulator
from tests.metal_sim.small_kernels import launch

TYPES = [(mx.bfloat16, mx.int32), (mx.float16, mx.uint32), (mx.float32, mx.int64)]
RARE_TYPES = [(mx.float32, mx.int8), (mx.float32, mx.uint64)]


def launches_of(name, floats, integers):
    """For each variant with these types, its launches in order."""
    kernel = KERNELS[name]
    calls = (launches(CUDA, kernel, *call) for call in retyped_probes(kernel, floats, integers))
    return list({repr(stages[-1].outputs): stages for stages in calls}.values())


def compile_together(variants, architecture="sm_90a"):
    """One program for all of a kernel's variants, since MLX's headers take most of the time."""
    nvrtc.require_nvrtc()
    source = "".join(
        nvrtc.wrap(f"{x.name}_{n}", x.inputs, x.outputs, x.source, "" if n else x.header)
        for n, x in enumerate(variants)
    )
    compiled = nvrtc.compile_source(source, architecture)
    stack_use = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", compiled.log)
    assert stack_use == [("0", "0")] * len(variants)
    return compiled


@pytest.mark.parametrize("name", KERNELS)
def test_compiles_without_warnings_or_spills(name):
    types = TYPES if KERNELS[name].work.staged else TYPES + RARE_TYPES
    variants = [launches_of(name, *pair) for pair in types]
    # Where the outputs may have several types too, they take turns.
    compile_together([each[n % len(each)][-1] for n, each in enumerate(variants)])


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("token_stats", "cut_tiles"),
        ("find_cutoff", "summarize_peaks"),
        ("find_cutoff", "narrow_nucleus"),
        ("sample_tokens", "summarize_twice"),
        ("settle_drafts", "try_drafts"),
        ("settle_drafts", "race_excess"),
        ("settle_blocks", "try_blocks"),
    ],
)
def test_the_other_stages_compile_too(name, stage):
    def first_launch(floats, integers):
        calls = retyped_probes(KERNELS[name], floats, integers)
        every = (each for call in calls for each in launches(CUDA, KERNELS[name], *call))
        return next(each for each in every if each.name == f"mlx_commit_{stage}")

    compile_together([first_launch(*pair) for pair in TYPES])


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90a"])
def test_the_logits_are_read_with_wide_loads_and_few_special_functions(architecture):
    variants = [launches_of("token_stats", *pair)[0][0] for pair in TYPES]
    compiled = compile_together(variants, architecture)
    entries = compiled.ptx.split(".entry")[1:]
    # A lane has 32 logits. Their exp2 comes three times: for a weight, for a softcap, and for a
    # softcap that goes before an adjustment.
    assert [len(re.findall(r"ld\.global(?:\.nc)?\.v4", x)) for x in entries] == [4, 4, 8]
    assert all(96 <= x.count("ex2.approx") <= 99 for x in entries)
    if architecture == "sm_90a":  # Two blocks of 256 threads fit a multiprocessor.
        assert max(map(int, re.findall(r"Used (\d+) registers", compiled.log))) <= 128


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_no_kernel_object_is_called_with_two_sets_of_types(kernel):
    """MLX keeps the source that it wrote for an object's first call, pointer types included."""
    seen = []

    def make_kernel(**_):
        seen.append(types := set())

        def call(*, inputs, output_shapes, output_dtypes, **_):
            types.add((*(x.dtype for x in inputs), *output_dtypes))
            return list(map(mx.zeros, output_shapes, output_dtypes))

        return call

    backend = simulated_backend(make_kernel, CUDA)
    with mock.patch.object(selfcheck, "find_fault", return_value=None):
        for pair in TYPES:
            for operands, settings in retyped_probes(kernel, *pair):
                assert backend.launch(kernel, operands, settings, mx.cpu, True)
    assert len(seen) >= len(TYPES)
    assert all(len(types) == 1 for types in seen)


def test_a_compile_error_is_reported():
    ((variant,),) = launches_of("accept_draft", *TYPES[0])
    with pytest.raises(nvrtc.CompileError, match="simd_min"):
        compile_together([variant._replace(source=variant.source.replace("mc::lanes_", "simd_"))])


def test_the_preludes_warp_functions_in_the_simulator():
    require_simulator()
    prelude = (KERNEL_FOLDER / CUDA.prelude).read_text()
    functions = re.search(
        r"template <typename T>\nMC_FUNCTION T lanes_sum.*(?=MC_FUNCTION void group_barrier)",
        prelude,
        re.DOTALL,
    )[0]
    intrinsics = """
    #define MC_FUNCTION inline
    #define __shfl_xor_sync(mask, value, distance) simd_shuffle_xor(value, distance)
    #define __shfl_up_sync(mask, value, distance) simd_shuffle_up(value, distance)
    #define threadIdx uint2(sim::own_lane() + 32, 0)
    """
    names = ("lanes_sum", "lanes_min", "lanes_max", "lanes_running_sum")
    body = "".join(f"y[{32 * n} + i] = {name}(x[i]);" for n, name in enumerate(names))
    x = np.arange(32, dtype=np.int32) * 7 % 32 - 9
    y = launch(body, mx.array(x), header=intrinsics + functions, output_shapes=[(4, 32)])
    assert y.tolist() == [[x.sum()] * 32, [x.min()] * 32, [x.max()] * 32, x.cumsum().tolist()]
