"""The pure-MLX backend, which serves when no kernel can, and the check that decides that."""

import subprocess
import sys
from functools import partial

import pytest

from bench.run import checked_calls, in_pure_mlx, ours
from mlx_commit import use_backend
from mlx_commit.benchmark import survey
from mlx_commit.benchmark.timing import peak_bytes
from mlx_commit.benchmark.workloads import on_canvas, on_logits

POSITIONS = 8
# These keep a promise that their baselines do not, and so have targets of their own.
APART = "token_logprobs", "EntropyBound", "token_probabilities", "expected_embedding"


@pytest.mark.on(device="cpu")
@pytest.mark.parametrize("place", range(len(survey.workloads())))
def test_against_the_eager_baseline(run, place):
    workload = survey.workloads(1 if run.is_dry else POSITIONS)[place]
    op = workload.name.partition(",")[0]
    name, case = (f"pure-MLX {op}", "") if op in APART else ("pure MLX", str(workload))
    with use_backend("fallback"):
        calls = checked_calls(workload, "ours", "eager")
        run.judge(f"{name}: time over eager", run.ratio(calls["ours"], calls["eager"]), case)
        if workload.shape[1] < 2**14:  # A canvas's peak is a few allocations, in any order.
            return
        # A peak depends on how far the thread that allocates runs ahead, so take the worst of two.
        peaks = {side: max(peak_bytes(call), peak_bytes(call)) for side, call in calls.items()}
        run.judge(f"{name}: memory over eager", peaks["ours"] / peaks["eager"], case)


@pytest.mark.on(device="gpu")
def test_against_our_kernels(run):
    shape = run.shape(32, 262144)
    workloads = [on_logits("token_stats", *shape, variant) for variant in ("", "all filters")]
    workloads += [on_logits(op, *shape) for op in ("token_probabilities", "top_tokens")]
    workloads += [on_canvas(op, 1, 256) for op in ("commit_step", "EntropyBound")]
    for workload in workloads:
        pure = partial(in_pure_mlx, in_pure_mlx(partial(ours, workload)))
        speedup = 1 / run.ratio(ours(workload), pure)
        run.judge("our kernels: faster than pure MLX", speedup, str(workload))


# In a new process, so that no sample is cached. The SIMD kernels stand in for the GPU.
CHECK = """
import time
import mlx.core as mx
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.backends.selfcheck import find_fault, native_answer, usual_variant
from mlx_commit.contract import KERNELS

for kernel in KERNELS.values():
    start = time.perf_counter()
    launch = lambda *call: BACKENDS["cpu"].launch(kernel, *call, mx.cpu, True)
    assert not find_fault(launch, usual_variant(kernel), native_answer)
    print(time.perf_counter() - start)
"""


@pytest.mark.on(device="cpu")
def test_first_use_checks(run):
    seconds = map(float, subprocess.check_output([sys.executable, "-c", CHECK]).split())
    run.judge("the slowest first-use check, without its compilation", max(seconds))
