"""What a call costs in Python on the Metal path. The model's next step waits for it."""

from itertools import count

import mlx.core as mx
import pytest

from bench.metal_path import build_seconds
from mlx_commit import token_stats
from mlx_commit.benchmark import workloads


def test_a_draw(run):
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
    work = "building token_stats with top_p: time over mlx-lm's sampler"
    run.judge(work, seconds["ours"] / seconds["host"], "1 x 151936")
    run.note(f"{work} (a new temperature each call)", seconds["new"] / seconds["host"])


@pytest.mark.parametrize("name", ["drop-in ops chained", "commit_step"])
def test_a_policy_step(run, name):
    workload = workloads.on_canvas(name, 1, 256)
    data = workload.make_input()
    mx.eval(data)
    calls = workload.calls(data)
    seconds = build_seconds({side: calls[side] for side in ("ours", "eager")})
    run.judge(f"building {name}: time over eager", seconds["ours"] / seconds["eager"], "1 x 256")
