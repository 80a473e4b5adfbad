"""Tokens per second through the hosts' own generation, model included."""

from functools import partial

import mlx.core as mx
import pytest

from tests.requirements import require_model

mlx_lm = pytest.importorskip("mlx_lm")
mlx_vlm = pytest.importorskip("mlx_vlm")
host_steps = pytest.importorskip("bench.host_steps")
batches = pytest.importorskip("mlx_commit.benchmark.batches")

pytestmark = pytest.mark.models

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Once upon a time, in a village by the sea,"


def load(host):
    """In float32, since MLX's 16-bit matmuls on a CPU are so slow that they would hide the rest."""
    model, tokenizer = host.load(require_model(SMOLLM))
    model.set_dtype(mx.float32)
    mx.eval(model.parameters())
    if host is mlx_vlm:
        tokenizer.stopping_criteria.reset([])
    return model, tokenizer, tokenizer.encode(PROMPT)


def compare(run, work, host, build, steps):
    requests = {"greedy": batches.GREEDY, "sampled": batches.SAMPLED}
    builders = {name: partial(build, settings) for name, settings in requests.items()}
    seconds, tokens = host_steps.step_seconds(host, builders, steps)
    assert tokens["greedy", True] == tokens["greedy", False]
    assert {len(step) for run in tokens.values() for step in run} == {8}

    for (name, patched), taken in seconds.items():
        run.note(f"{work}, {name}, {'patched' if patched else 'unpatched'}", 8 / taken, " tok/s")
    before, after = (seconds["sampled", x] / seconds["greedy", x] for x in (False, True))
    run.note(f"{work}, unpatched, a sampled step over a greedy one", before)
    run.judge("patched, eight samplers: a step over a greedy one", after, work)


def test_mlx_lm_batch(run):
    model, _, prompt = load(mlx_lm)
    build = partial(batches.lm_batch, model, prompt)
    compare(run, "mlx-lm, SmolLM2, a batch of 8", "mlx_lm", build, steps=30)


def test_mlx_vlm_batch(run):
    build = partial(host_steps.vlm_batch, *load(mlx_vlm))
    compare(run, "mlx-vlm, SmolLM2, a batch of 8", "mlx_vlm.sampling", build, steps=30)


def test_mlx_vlm_server_groups(run):
    build = partial(batches.vlm_server_batches, *load(mlx_vlm))
    compare(run, "mlx-vlm, SmolLM2, 8 batches of 1", "mlx_vlm.sampling", build, steps=10)


def test_mlx_vlm_top_logprobs(run):
    options = {"compute_logprobs": True, "top_logprobs_k": 20}
    build = partial(host_steps.vlm_batch, *load(mlx_vlm), batches.GREEDY, **options)
    seconds, tokens = host_steps.step_seconds("mlx_vlm.sampling", {"top": build}, steps=10)
    assert tokens["top", True] == tokens["top", False]
    for (_, patched), taken in seconds.items():
        work = "mlx-vlm, SmolLM2, a batch of 8, greedy with 20 top logprobs"
        run.note(f"{work}, {'patched' if patched else 'unpatched'}", 8 / taken, " tok/s")
