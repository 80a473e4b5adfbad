"""The hosts' per-step sampling work at their real shapes, with our ops and without."""

from functools import partial

import mlx.core as mx
import pytest

import mlx_commit
from mlx_commit.benchmark.inputs import logits
from mlx_commit.benchmark.timing import median_seconds, seconds_once
from mlx_commit.integrations.lm_sampler import make_sampler

diffusion = pytest.importorskip("mlx_vlm.generate.diffusion")
sample_utils = pytest.importorskip("mlx_lm.sample_utils")
tiny_models = pytest.importorskip("tests.integrations.tiny_models")

CANVAS, VOCAB = 256, 262144


def describe(options):
    return ", ".join(f"{name}={value}" for name, value in options.items())


def masked_sampler(build, vocab, options):
    """One step's sampling, as the host's call and as ours."""
    host, x = build().language_model, logits(32, vocab)
    theirs = partial(host._sample_with_temperature_topk_topp, x)
    with mlx_commit.patch():
        ours = partial(host._sample_with_temperature_topk_topp, x)

    (their_ids, their_confidence), (ids, confidence) = theirs(), ours()
    assert mx.array_equal(ids, their_ids)
    assert mx.allclose(confidence, their_confidence, atol=1e-3)
    return {"host": partial(theirs, **options), "ours": partial(ours, **options)}


def lm_sampler(options):
    x = logits(1, VOCAB)[0]
    logprobs = x - mx.logsumexp(x, keepdims=True)
    theirs, ours = sample_utils.make_sampler(**options), make_sampler(**options)

    assert mx.array_equal(make_sampler()(logprobs), sample_utils.make_sampler()(logprobs))
    # Draws differ, so check that ours score no lower than the last token that mlx-lm keeps.
    for name in options.keys() - {"temp"}:
        kept = getattr(sample_utils, f"apply_{name}")(logprobs, options[name])
        lowest = mx.where(kept > -mx.inf, kept, mx.inf).min()
        assert all(logprobs[0, ours(logprobs)] >= lowest for _ in range(8))
    return {"host": partial(theirs, logprobs), "ours": partial(ours, logprobs)}


SAMPLED = {"temperature": 0.7}
MASKED_CASES = {
    f"{name}, 32 x {vocab}, {describe(options)}": partial(masked_sampler, build, vocab, options)
    for name, build, vocab in [
        ("LLaDA2", tiny_models.llada2, 157184),
        ("Nemotron", tiny_models.nemotron, 131072),
    ]
    for options in [{"temperature": 0.0}, SAMPLED, SAMPLED | {"top_k": 50, "top_p": 0.9}]
}
LM_CASES = {
    f"mlx-lm's sampler, 1 x {VOCAB}, {describe(options)}": partial(lm_sampler, options)
    for options in [
        {"temp": 0.7, "top_k": 50},
        {"temp": 0.7, "top_p": 0.9},
        {"temp": 0.7, "min_p": 0.05},
        {"temp": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.05},
    ]
}
CASES = MASKED_CASES | LM_CASES


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("side", ["host", "ours"])
def test_sampling(timed, case, side):
    timed(CASES[case]()[side], group=case)


@pytest.mark.target
@pytest.mark.parametrize("case", CASES)
def test_sampling_against_the_host(target, case):
    seconds = median_seconds(CASES[case]())
    target(f"{case}, against the host", seconds["host"] / seconds["ours"], at_least=20)


def diffusion_gemma_step(x, sampler):
    """One step of the host's own loop on logits `x`, returning the next canvas."""
    model, tokenizer = tiny_models.diffusion_gemma(canvas_length=CANVAS), tiny_models.tokenizer()
    tokenizer.stopping_criteria = lambda _: True
    # With no columns the softmax is still computed, but not the product, which is the model's work.
    model.diffusion_prepare_self_conditioning = lambda: mx.zeros((VOCAB, 0), mx.bfloat16)
    canvases = []

    def decoder(canvas, self_conditioning=None, **_):
        if self_conditioning is None:
            return x
        mx.eval(canvas, self_conditioning)
        canvases.append(canvas)
        return mx.zeros((1, CANVAS, 1))  # The closing step only takes an argmax.

    def step():
        mx.random.seed(0)
        options = {"max_tokens": CANVAS, "max_denoising_steps": 2, "diffusion_sampler": sampler}
        list(
            diffusion.stream_diffusion_generate(
                *(model, tokenizer, tokenizer, mx.array([[5]]), None, None),
                skip_special_token_ids=(),
                **options,
            )
        )
        return canvases.pop()

    model.diffusion_decoder_logits = decoder
    return step


@pytest.mark.target
@pytest.mark.parametrize("sampler", ["confidence-threshold", "entropy-bound"])
def test_diffusion_gemma_against_the_host(target, sampler):
    x = logits(CANVAS, VOCAB, dtype=mx.float32)
    step = diffusion_gemma_step(x, sampler)

    def out_of_reach():
        scaled = x / 0.8
        return mx.argmax(scaled, axis=-1), scaled.astype(mx.bfloat16)

    # The host takes seconds, so one run gives both its answer and its time.
    their_steps = []
    host_seconds = seconds_once(lambda: their_steps.append(step()))
    with mlx_commit.patch():
        assert mx.array_equal(step(), their_steps[0])
        seconds = median_seconds({"ours": step, "out of reach": out_of_reach})

    name = f"DiffusionGemma, {CANVAS} x {VOCAB}, {sampler}"
    target(f"{name}, against the host", host_seconds / seconds["ours"])
    target(f"{name}, if the hooked work were free", host_seconds / seconds["out of reach"])
