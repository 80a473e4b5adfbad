"""The native CPU backend's speed targets. Both sides of a ratio are timed in turns."""

import mlx.core as mx
import pytest

from bench.answers import checked_calls
from mlx_commit.benchmark.timing import (
    median_seconds,
    peak_bytes,
    single_read,
    trivial_op,
)
from mlx_commit.benchmark.workloads import FILTERS, on_canvas, on_logits

pytestmark = [pytest.mark.target, pytest.mark.usefixtures("native")]

ROWS, VOCAB = 32, 262144
LINEAR = 12  # ten times the work, and a fifth more for noise and for leaving the cache


def ours(workload):
    return checked_calls(workload, "ours")["ours"]


def ratio(call, reference):
    seconds = median_seconds({"call": call, "reference": reference}, warm_up=False)
    return seconds["call"] / seconds["reference"]


@pytest.mark.parametrize(
    ("workload", "baseline", "speedup"),
    [
        (on_canvas("drop-in ops chained", 1, 256), "eager", 8),
        (on_canvas("commit_step", 1, 256), "eager", 15),
        (on_canvas("commit_step", 1, 256), "compiled", 5),
        (on_canvas("commit_step", 256, 1024), "compiled", 40),
        (on_logits("token_stats", ROWS, VOCAB), "compiled", 150),
    ],
    ids=str,
)
def test_speedup(target, workload, baseline, speedup):
    calls = checked_calls(workload, "ours", baseline)
    measured = ratio(calls[baseline], calls["ours"])
    target(f"{workload}: faster than {baseline}", measured, at_least=speedup)


def test_step_against_a_trivial_op(target):
    workload = on_canvas("commit_step", 1, 256)
    target(f"{workload}: time over one trivial op", ratio(ours(workload), trivial_op()), at_most=2)


def test_stats_against_one_read(target):
    workload = on_logits("token_stats", ROWS, VOCAB)
    measured = ratio(ours(workload), single_read(workload.make_input()[0]))
    target(f"{workload}: time over one single-threaded read", measured, at_most=3)


def test_stats_memory(target):
    workload = on_logits("token_stats", ROWS, VOCAB)
    share = peak_bytes(ours(workload)) / workload.make_input()[0].nbytes
    target(f"{workload}: extra MLX memory over the logits", 100 * share, at_most=2, unit="%")


@pytest.mark.parametrize(
    ("variant", "flat", "limit"),
    [("softcap", False, 2), *((name, flat, 3) for flat in (False, True) for name in FILTERS)],
)
def test_cost_of_an_option(target, variant, flat, limit):
    workload = on_logits("token_stats", ROWS, VOCAB, variant, flat=flat)
    plain = on_logits("token_stats", ROWS, VOCAB, flat=flat)
    target(f"{workload}: time over plain", ratio(ours(workload), ours(plain)), at_most=limit)


@pytest.mark.parametrize("flat", [False, True])
def test_cost_of_top_p_in_float32(target, flat):
    workload = on_logits("token_stats", ROWS, VOCAB, "top_p", dtype=mx.float32, flat=flat)
    plain = on_logits("token_stats", ROWS, VOCAB, dtype=mx.float32, flat=flat)
    target(f"{workload}: time over plain", ratio(ours(workload), ours(plain)), at_most=3)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("build", "op", "shape"),
    [
        (on_canvas, "drop-in ops chained", (1, 256)),
        (on_canvas, "commit_step", (1, 256)),
        (on_canvas, "commit_step", (256, 1024)),
        (on_logits, "token_stats", (ROWS, VOCAB)),
    ],
    ids=["chain", "small step", "large step", "stats"],
)
def test_linear_growth(target, build, op, shape, axis):
    small = build(op, *shape)
    large = build(op, *(size * 10 if i == axis else size for i, size in enumerate(shape)))
    target(f"{large}: time over {small.size}", ratio(ours(large), ours(small)), at_most=LINEAR)
