"""What mlx-lm's sampling costs in Python on the Metal path, patched and not."""

from contextlib import nullcontext
from functools import partial
from statistics import median
from unittest import mock

import mlx.core as mx
import pytest

from bench.metal_path import build_seconds, graph_nodes
from mlx_commit import patch

sample_utils = pytest.importorskip("mlx_lm.sample_utils")
generate = pytest.importorskip("mlx_lm.generate")

VOCAB = 151936


def own_samplers(count):
    return [
        sample_utils.make_sampler(0.7, top_p=0.9 + i / 1000, top_k=20 + i) for i in range(count)
    ]


def step_of(samplers):
    """The host's own step around a model that does nothing. It returns the next tokens."""
    count = len(samplers)
    logits, tokens = mx.zeros((count, 1, VOCAB), mx.bfloat16), mx.zeros(count, mx.uint32)
    mx.eval(logits, tokens)
    batch = generate.GenerationBatch.empty(lambda *_, **__: logits, sample_utils.greedy_sampler)
    batch.uids, batch.samplers = list(range(count)), samplers
    batch.tokens, batch._token_context = [[] for _ in samplers], [None] * count
    batch.stop_sequences = [generate.StopSequences() for _ in samplers]
    batch._matchers = [stops.matcher() for stops in batch.stop_sequences]

    def step():
        batch._next_tokens = tokens
        batch._step()
        return batch._next_tokens

    return step


def without_evaluation():
    return mock.patch.multiple(mx, eval=lambda *_: None, async_eval=lambda *_: None)


def test_the_graph_of_a_batch(run):
    def nodes(step):
        mx.random.seed(0)  # Or a graph would hold the splits of the key before it.
        return graph_nodes(step)

    with patch("mlx_lm") as applied:
        steps = [step_of(own_samplers(count)) for count in (2, 32)]
        with without_evaluation():
            few, many = map(nodes, steps)
    assert applied.served.total() == 2 and many["CustomKernel"]
    run.judge(
        "a patched mlx-lm step: graph nodes at 32 requests over 2", many.total() / few.total()
    )
    run.note("a patched mlx-lm step: our launches", many["CustomKernel"], "")


def test_the_time_to_build_a_step(run):
    logprobs, tokens = mx.zeros((1, VOCAB), mx.bfloat16), mx.zeros(8, mx.uint32)
    mx.eval(logprobs, tokens)
    batch, alone = [], []
    for side in [nullcontext, partial(patch, "mlx_lm")] * 5:
        with side():
            calls = {
                "batch": step_of(own_samplers(8)),
                "no sampler": step_of([lambda _: tokens] * 8),
                "alone": partial(sample_utils.make_sampler(0.8, top_p=0.9), logprobs),
            }
            with without_evaluation():
                seconds = build_seconds(calls, rounds=40, turns=5)
        batch.append(seconds["batch"] - seconds["no sampler"])
        alone.append(seconds["alone"])
    for requests, times in ("8 requests", batch), ("one request with top_p", alone):
        work = f"building patched sampling for {requests}: time over mlx-lm's"
        run.judge(work, median(times[1::2]) / median(times[::2]))
