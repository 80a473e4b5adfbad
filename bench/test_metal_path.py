"""What a call costs in Python on the Metal path. The model's next step waits for it."""

from itertools import count

import mlx.core as mx
import pytest

from bench.metal_path import build_seconds
from mlx_commit import token_stats
from mlx_commit.benchmark import workloads

pytestmark = pytest.mark.target


def test_a_draw(target):
    sampler = pytest.importorskip("mlx_lm.sample_utils").make_sampler(0.8, top_p=0.9)
    logits, calls = mx.zeros((1, 151936), mx.bfloat16), count()
    mx.eval(logits)
    seconds = build_seconds(
        {
            "ours": lambda: token_stats(logits, temperature=0.8, top_p=0.9),
            "new": lambda: token_stats(logits, temperature=0.8 + next(calls) / 1e5, top_p=0.9),
            "host": lambda: sampler(logits),
        }
    )
    print(seconds)
    work = "building token_stats with top_p for Metal, 1 x 151936, over mlx-lm's sampler"
    target(work, seconds["ours"] / seconds["host"], at_most=5)
    target("the same with a new temperature in each call", seconds["new"] / seconds["host"])


@pytest.mark.parametrize(("name", "limit"), [("drop-in ops chained", 0.45), ("commit_step", 0.2)])
def test_a_policy_step(target, name, limit):
    workload = workloads.on_canvas(name, 1, 256)
    data = workload.make_input()
    mx.eval(data)
    calls = workload.calls(data)
    seconds = build_seconds({side: calls[side] for side in ("ours", "eager")})
    print(seconds)
    work = f"building {workload} for Metal, over the step op by op"
    target(work, seconds["ours"] / seconds["eager"], at_most=limit)
