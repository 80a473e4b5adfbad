"""Tokens per second and whole steps through the hosts' own generation, model included."""

from functools import partial

import mlx.core as mx
import pytest

from tests.requirements import require_model

mlx_lm = pytest.importorskip("mlx_lm")
mlx_vlm = pytest.importorskip("mlx_vlm")
batches = pytest.importorskip("mlx_commit.benchmark.batches")
whole_step = pytest.importorskip("mlx_commit.benchmark.whole_step")

pytestmark = [pytest.mark.target, pytest.mark.usefixtures("native")]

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


def compare(target, work, host, build, steps):
    requests = {"greedy": batches.GREEDY, "sampled": batches.SAMPLED}
    builders = {name: partial(build, settings) for name, settings in requests.items()}
    seconds, tokens = batches.step_seconds(host, builders, steps)
    assert tokens["greedy", True] == tokens["greedy", False]
    assert {len(step) for run in tokens.values() for step in run} == {8}

    for (name, patched), taken in seconds.items():
        target(f"{work}, {name}, {'patched' if patched else 'unpatched'}", 8 / taken, unit=" tok/s")
    before, after = (seconds["sampled", x] / seconds["greedy", x] for x in (False, True))
    target(f"{work}, unpatched, a sampled step over a greedy one", before)
    target(f"{work}, patched, a sampled step over a greedy one", after, at_most=1.03)


def test_mlx_lm_batch(target):
    model, _, prompt = load(mlx_lm)
    build = partial(batches.lm_batch, model, prompt)
    compare(target, "mlx-lm, SmolLM2, a batch of 8", "mlx_lm", build, steps=30)


def test_mlx_vlm_batch(target):
    build = partial(batches.vlm_batch, *load(mlx_vlm))
    compare(target, "mlx-vlm, SmolLM2, a batch of 8", "mlx_vlm.sampling", build, steps=30)


def test_mlx_vlm_server_groups(target):
    build = partial(batches.vlm_server_batches, *load(mlx_vlm))
    compare(target, "mlx-vlm, SmolLM2, 8 batches of 1", "mlx_vlm.sampling", build, steps=12)


def test_mlx_vlm_top_logprobs(target):
    options = {"compute_logprobs": True, "top_logprobs_k": 20}
    build = partial(batches.vlm_batch, *load(mlx_vlm), batches.GREEDY, **options)
    seconds, tokens = batches.step_seconds("mlx_vlm.sampling", {"top": build}, steps=15)
    assert tokens["top", True] == tokens["top", False]
    for (_, patched), taken in seconds.items():
        work = "mlx-vlm, SmolLM2, a batch of 8, greedy with 20 top logprobs"
        target(f"{work}, {'patched' if patched else 'unpatched'}", 8 / taken, unit=" tok/s")


def test_diffusion_gemma_step(target):
    found = whole_step.measure(whole_step.build_model(), turns=3)
    assert found.agreement("exact") == 1
    assert 5 < found.entropy < 9

    work = f"DiffusionGemma, {whole_step.CANVAS} x {whole_step.WIDTH} x {whole_step.VOCAB}"
    target(f"{work}, the head's matmul", found.head_seconds, unit=" s")
    for side, cost in found.sides.items():
        ratio, megabytes = (1.7, 350) if side == "sparse" else (None, None)
        target(
            f"{work}, {side}, a step over that", cost.seconds / found.head_seconds, at_most=ratio
        )
        target(f"{work}, {side}, memory", cost.peak_bytes / 1e6, at_most=megabytes, unit=" MB")
    target(f"{work}, sparse, the host's tokens", 100 * found.agreement("sparse"), unit="%")
