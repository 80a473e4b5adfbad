"""The commit step and the acceptance rules, against their baselines and the cost of one launch."""

import mlx.core as mx
import pytest

from bench.more_workloads import on_canvas
from bench.run import checked_calls, ours
from mlx_commit import active_backend
from mlx_commit.backends.gpu import CUDA, METAL
from mlx_commit.benchmark.timing import trivial_op
from mlx_commit.contract.policy import COMMIT_STEP

DIALECTS = {"metal": METAL, "cuda": CUDA}


@pytest.mark.parametrize(
    ("workload", "baseline"),
    [
        (on_canvas("drop-in ops chained", 1, 256), "eager"),
        (on_canvas("commit_step", 1, 256), "eager"),
        (on_canvas("commit_step", 1, 256), "compiled"),
        (on_canvas("commit_step", 256, 1024), "compiled"),
    ],
    ids=str,
)
def test_speedup(run, workload, baseline):
    calls = checked_calls(workload, "ours", baseline)
    run.judge(f"{workload}: faster than {baseline}", 1 / run.ratio(calls["ours"], calls[baseline]))


@pytest.mark.on(device="cpu")
@pytest.mark.parametrize("step", ["drop-in ops chained", "commit_step"])
def test_against_a_trivial_op(run, step):
    workload = on_canvas(step, 1, 256)
    run.judge(f"{workload}: time over one trivial op", run.ratio(ours(workload), trivial_op()))


@pytest.mark.on(device="gpu")
@pytest.mark.parametrize("batch", [1, 64])
def test_against_an_empty_kernel(run, batch):
    if run.device != "gpu":
        pytest.skip("an empty kernel needs a GPU")
    workload = on_canvas("commit_step", batch, 256)
    empty = empty_step(DIALECTS[active_backend()].make_kernel, workload.make_input())
    seconds = run.seconds({"ours": ours(workload), "empty": empty})
    measured = seconds["ours"] / seconds["empty"]
    run.judge("commit_step: time over an empty kernel", measured, workload.size)


def empty_step(make_kernel, canvas):
    """A kernel that does nothing, with commit_step's arrays."""
    sampled_ids, sampled_confidence, greedy_ids, greedy_confidence, entropy, _ = canvas.stats
    proposal = sampled_ids, greedy_ids, sampled_confidence, greedy_confidence, entropy
    stop_ids, words = mx.array([[0] * 8], mx.int64), mx.array([0] * 32, mx.uint32)
    arrays = [*proposal, *canvas.state, stop_ids, *canvas.limits, words]
    shapes, dtypes = zip(*COMMIT_STEP.layout(COMMIT_STEP.Operands(*arrays), None), strict=True)
    program = make_kernel(
        "empty_step", COMMIT_STEP.Operands._fields, COMMIT_STEP.Results._fields, ""
    )
    launch = {"grid": (32, len(entropy), 1), "threadgroup": (32, 1, 1)}
    return lambda: program(inputs=arrays, output_shapes=shapes, output_dtypes=dtypes, **launch)


@pytest.mark.parametrize("shape", [(2560, 1024), (256, 10240)], ids=str)
def test_linear_growth(run, shape):
    large, small = (on_canvas("commit_step", *run.shape(*size)) for size in (shape, (256, 1024)))
    run.judge("ten times the size: time", run.ratio(ours(large), ours(small)), str(large))


@pytest.mark.on(device="gpu")
@pytest.mark.parametrize("width", [256, 1024, 4096])
@pytest.mark.parametrize("rule", ["EntropyBound", "Factor"])
def test_narrow_launches(run, rule, width):
    run.judge_against_plain_mlx(on_canvas(rule, *run.shape(1, width)))
