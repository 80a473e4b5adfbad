"""The hosts' per-step sampling work at their real shapes, with our ops and without."""

from functools import partial

import mlx.core as mx
import pytest

import mlx_commit
from mlx_commit.benchmark.inputs import logits
from mlx_commit.integrations.lm_sampler import make_sampler

sample_utils = pytest.importorskip("mlx_lm.sample_utils")
tiny_models = pytest.importorskip("tests.integrations.tiny_models")

VOCAB = 262144


def describe(options):
    return ", ".join(f"{name}={value}" for name, value in options.items())


def masked_sampler(build, vocab, options, request):
    """One step's sampling, as the host's call and as ours."""
    host, x = build().language_model, logits(32, vocab)
    theirs = partial(host._sample_with_temperature_topk_topp, x)
    request.addfinalizer(mlx_commit.patch().undo)
    ours = partial(host._sample_with_temperature_topk_topp, x)

    (their_ids, their_confidence), (ids, confidence) = theirs(), ours()
    assert mx.array_equal(ids, their_ids)
    assert mx.allclose(confidence, their_confidence, atol=1e-3)
    return {"host": partial(theirs, **options), "ours": partial(ours, **options)}


def lm_sampler(options, _):
    """From logits to a token. mlx-lm normalises before any sampler, so both sides pay for that."""
    x = logits(1, VOCAB)[0]
    logprobs = x - mx.logsumexp(x, keepdims=True)
    theirs, ours = sample_utils.make_sampler(**options), make_sampler(**options)

    assert mx.array_equal(make_sampler()(logprobs), sample_utils.make_sampler()(logprobs))
    # Draws differ, so check that ours score no lower than the last token that mlx-lm keeps.
    for name in options.keys() - {"temp"}:
        kept = getattr(sample_utils, f"apply_{name}")(logprobs, options[name])
        lowest = mx.where(kept > -mx.inf, kept, mx.inf).min()
        assert all(logprobs[0, ours(logprobs)] >= lowest for _ in range(8))
    return {
        "host": lambda: theirs(x - mx.logsumexp(x, keepdims=True)),
        "ours": lambda: ours(x - mx.logsumexp(x, keepdims=True)),
    }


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
    f"mlx-lm's logsumexp and sampler, 1 x {VOCAB}, {describe(options)}": partial(
        lm_sampler, options
    )
    for options in [
        {"temp": 0.7, "top_k": 50},
        {"temp": 0.7, "top_p": 0.9},
        {"temp": 0.7, "min_p": 0.05},
        {"temp": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.05},
    ]
}
CASES = MASKED_CASES | LM_CASES


@pytest.mark.parametrize("case", CASES)
def test_sampling_against_the_host(run, case, request):
    if run.is_dry:
        pytest.skip("it has only real shapes")
    seconds = run.seconds(CASES[case](request))
    speedup = seconds["host"] / seconds["ours"]
    if case in MASKED_CASES:
        run.judge("a masked diffusion model's sampling: faster patched", speedup, case)
    else:  # mlx-lm's target is its whole step.
        run.note(f"{case}: faster with ours", speedup)
