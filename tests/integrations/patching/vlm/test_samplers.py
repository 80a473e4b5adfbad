"""Each replacement against the host's own function, on the same arrays."""

import weakref

import mlx.core as mx
import numpy as np
import pytest
from mlx_vlm.generate import diffusion
from mlx_vlm.generate.common import DiffusionRNG
from mlx_vlm.models.nemotron_labs_diffusion import language as nemotron

from mlx_commit import patch
from tests.integrations import tiny_models
from tests.integrations.patching.comparison import DRAWS, assert_same_distribution

DTYPES = [mx.float32, mx.bfloat16, mx.float16]


def random_logits(shape=(1, 16, 1000), dtype=mx.float32):
    return (6 * mx.random.normal(shape, key=mx.random.key(0))).astype(dtype)


def unpatched_and_patched(call):
    expected = call()
    with patch():
        return expected, call()


def assert_alike(expected, actual):
    for theirs, ours in zip(expected, actual, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours.astype(mx.float32), theirs.astype(mx.float32), atol=2e-5)


@pytest.fixture(params=[tiny_models.llada2, tiny_models.nemotron])
def host(request):
    return request.param().language_model


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_greedy_tokens_and_confidences_keep_the_hosts_dtype_and_rounding(host, dtype):
    logits = random_logits(dtype=dtype)
    # The hosts do not filter at temperature 0.
    options = {"temperature": 0.0, "top_k": 2, "top_p": 0.5}
    assert_alike(
        *unpatched_and_patched(lambda: host._sample_with_temperature_topk_topp(logits, **options))
    )


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 0, "top_p": 1.0},
        {"temperature": 1.5, "top_k": -1, "top_p": 1.5},
        {"temperature": 1.5, "top_k": 5},
        {"temperature": 0.6, "top_p": 0.8},
        {"temperature": 1.5, "top_k": 6, "top_p": 0.7},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 1e-3},
    ],
    ids=repr,
)
def test_draws_follow_the_hosts_distribution_with_its_confidence(host, options):
    logits = mx.tile(random_logits((12,)) / 6, (1, DRAWS, 1))
    mx.random.seed(0)
    expected, actual = unpatched_and_patched(
        lambda: host._sample_with_temperature_topk_topp(logits, **options)
    )
    assert_same_distribution(expected[0], actual[0])
    theirs, ours = (
        dict(zip(ids[0].tolist(), confidence[0].tolist(), strict=True))
        for ids, confidence in (expected, actual)
    )
    assert ours == pytest.approx(theirs, abs=2e-5)


def samplers():
    llada2 = tiny_models.llada2().language_model
    nemotron = tiny_models.nemotron().language_model
    return [
        lambda x, **options: llada2._sample_with_temperature_topk_topp(x, **options)[0],
        lambda x, **options: nemotron._sample_with_temperature_topk_topp(x, **options)[0],
        lambda x, **options: nemotron._sample_tokens(x, **options),
        lambda x, **options: diffusion._diffusion_sample_canvas(x, mx.int64, **options),
    ]


@pytest.mark.parametrize("temperature", [0.0, 0.7, 1.0])
@pytest.mark.parametrize("own_rng", [False, True])
def test_random_state_is_used_as_the_host_uses_it(temperature, own_rng):
    def draw_and_see_what_comes_next(sample):
        mx.random.seed(1)
        rng = DiffusionRNG(2)
        ids = sample(random_logits(), temperature=temperature, rng=rng if own_rng else None)
        return ids.dtype, ids.shape, rng().tolist(), mx.random.uniform().item()

    all_samplers = samplers()
    expected, actual = unpatched_and_patched(
        lambda: [draw_and_see_what_comes_next(sample) for sample in all_samplers]
    )
    assert actual == expected


def test_a_requests_rng_decides_its_draw():
    logits = random_logits() / 6
    with patch():
        for sample in samplers():
            first, again, other = (
                sample(logits, temperature=1.0, rng=DiffusionRNG(seed)).tolist()
                for seed in (1, 1, 2)
            )
            assert first == again != other


@pytest.mark.parametrize("temperature", [-1.0, 0.0, 1e-6, 0.01, 0.02])
def test_diffusion_gemma_keeps_its_temperature_clamp(temperature):
    logits = mx.tile(mx.array([0.0, 0.01, 0.02]), (1, DRAWS, 1))
    mx.random.seed(0)
    assert_same_distribution(
        *unpatched_and_patched(
            lambda: diffusion._diffusion_sample_canvas(logits, mx.int32, temperature)
        )
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_diffusion_gemma_scores_any_token(dtype):
    logits = random_logits(dtype=dtype) / 2
    runners_up = mx.argsort(logits)[..., -2]
    assert_alike(
        *unpatched_and_patched(
            lambda: (
                diffusion._diffusion_token_probability(logits, runners_up),
                diffusion._diffusion_token_entropy(logits),
            )
        )
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", [None, "affine", "mxfp4"])
def test_self_conditioning_is_the_hosts(dtype, mode):
    decoder = tiny_models.diffusion_gemma().model.decoder
    decoder.set_dtype(dtype)
    if mode:
        decoder.embed_tokens = decoder.embed_tokens.to_quantized(32, 4, mode=mode)
    logits = random_logits((1, 8, tiny_models.VOCAB_SIZE)) / 2
    context = decoder.diffusion_prepare_self_conditioning()
    expected, actual = unpatched_and_patched(
        lambda: (
            decoder.diffusion_self_conditioning(logits, context),
            decoder._embed_canvas(mx.arange(8)[None], logits),
        )
    )
    for theirs, ours in zip(expected, actual, strict=True):
        assert ours.dtype == theirs.dtype
        assert mx.allclose(ours, theirs, atol=max(2e-5, 4 * mx.finfo(ours.dtype).eps))


def test_logits_overwritten_in_place_are_read_again():
    logits = mx.zeros((1, 1, 4))
    with patch():
        assert diffusion._diffusion_token_entropy(logits).item() == pytest.approx(np.log(4))
        logits[..., 2:] = -mx.inf
        assert diffusion._diffusion_token_entropy(logits).item() == pytest.approx(np.log(2))


def test_a_steps_logits_are_freed_as_soon_as_the_host_drops_them():
    model = tiny_models.diffusion_gemma()
    seen, alive = [], []

    def watch(logits, context, original=model.diffusion_self_conditioning):
        alive.append(sum(earlier() is not None for earlier in seen))
        seen.append(weakref.ref(logits))
        return original(logits, context)

    model.diffusion_self_conditioning = watch
    with patch():
        tiny_models.generate_ids(model, temperature=0.7)
    assert len(alive) > 1
    assert not any(alive)
    assert seen[-1]() is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nemotrons_chunked_head_is_the_hosts(dtype):
    # Each row of the head appears twice, so every winner is tied across chunks.
    weight = mx.tile(random_logits((128, 8), dtype) / 6, (2, 1))
    hidden = random_logits((1, 16, 8), dtype) / 6
    assert_alike(
        *unpatched_and_patched(
            lambda: (
                *nemotron._chunked_greedy_score_weight(weight, hidden, 4, return_prob=True),
                nemotron._chunked_greedy_score_weight(weight, hidden, 4, return_prob=False),
            )
        )
    )


@pytest.mark.parametrize(
    ("weight", "hidden", "chunks"),
    [
        (mx.ones((8, 4)), mx.ones((1, 2, 4)), 1),
        (mx.ones((8, 4)), mx.ones((1, 2, 4)), 3),
        (mx.ones((8, 4)), mx.ones((2, 4)), 2),
        (mx.ones((8, 4), mx.uint32), mx.ones((1, 2, 4)), 2),
        (mx.ones((8, 2)), mx.ones((1, 2, 4)), 2),
    ],
)
def test_nemotrons_chunked_head_declines_what_the_host_declines(weight, hidden, chunks):
    assert unpatched_and_patched(
        lambda: nemotron._chunked_greedy_score_weight(weight, hidden, chunks, return_prob=True)
    ) == (None, None)
