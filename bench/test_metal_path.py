"""What calls cost on the Metal path: Python's time, which the model waits for, and traces."""

from itertools import count

import mlx.core as mx
import pytest

from bench import traffic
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


GAINED = "memory gained on the Metal path under mixed requests"


@pytest.mark.parametrize(
    ("mix", "threads"),
    [("batch_sampler", 1), ("batch_sampler", 4), ("patched_host", 1), ("bare_ops", 1)],
)
def test_memory_when_most_steps_are_new(run, mix, threads):
    steps = 40 if run.is_dry else 3000
    cost = traffic.cost(getattr(traffic, mix), traffic.odd_request, 50, steps, threads)
    run.judge(GAINED, cost.megabytes, f"{mix}, odd requests, threads: {threads}")


@pytest.mark.parametrize("mix", ["batch_sampler", "patched_host"])
def test_a_realistic_mix(run, mix):
    steps = 40 if run.is_dry else 60_000
    cost = traffic.cost(getattr(traffic, mix), traffic.usual_request, 5000, steps)
    run.judge(GAINED, cost.megabytes, f"{mix}, usual requests")
    run.judge("steps that trace again under a realistic mix", cost.traced_percent, mix)
