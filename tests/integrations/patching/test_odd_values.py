"""The patched hosts against their own code, on values that models and clients seldom give."""

import math
from types import SimpleNamespace

import mlx.core as mx
import pytest
from mlx_lm import sample_utils as lm_utils
from mlx_lm import server as lm_server
from mlx_vlm import sample_utils as vlm_utils
from mlx_vlm.generate import diffusion

from mlx_commit import patch
from mlx_commit.integrations.patching.vlm import top_logprobs as vlm_top_logprobs
from tests.integrations import tiny_models

pytestmark = pytest.mark.usefixtures("native")

INF, VOCAB = math.inf, 1 << 16


def with_logits(values, rest=0.0, dtype=mx.float16):
    logits = mx.full((1, VOCAB), rest, dtype)
    for token, value in values.items():
        logits[0, token] = value
    return logits


def normalized(logits):
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def outcome(call):
    mx.random.seed(0)
    try:
        result = call()
        return repr(result.tolist() if isinstance(result, mx.array) else result)
    except ValueError as error:
        return f"raises {error}"
    finally:
        mx.random.seed(0)  # An error in a compiled sampler spoils the random state.


def assert_alike(calls):
    expected = [outcome(call) for call in calls]
    with patch("mlx_lm", "mlx_vlm") as applied:
        assert [outcome(call) for call in calls] == expected
    return applied


def test_greedy_tokens_and_top_logprobs_of_overflows_ties_and_masks():
    tokenizer = SimpleNamespace(convert_ids_to_tokens=list)
    rows = [
        with_logits({5002: INF, 9000: INF}),
        with_logits({5002: INF}, dtype=mx.float32),
        with_logits({7: 65504, 5002: 65504}, -65504),
        with_logits({7: 1.0}, -INF),
        with_logits({}, -INF),
    ]
    calls = [
        lambda x: lm_utils.make_sampler()(normalized(x)),
        lambda x: vlm_utils.make_sampler()(normalized(x)),
        lambda x: vlm_utils.greedy_argmax(x),
        lambda x: diffusion._diffusion_sample_canvas(x, mx.int32, 0.0),
        lambda x: sorted(
            y["id"] for y in lm_server._format_top_logprobs(normalized(x)[0], 3, tokenizer)
        ),
    ]
    applied = assert_alike([lambda f=f, x=x: f(x) for f in calls for x in rows])
    assert applied.served.total() >= 4 * len(rows)


def test_a_logit_that_has_overflowed_wins_a_draw():
    logits = with_logits({5002: INF})
    with patch("mlx_lm"):
        sampler = lm_utils.make_sampler(0.7, top_p=0.9, top_k=5, min_p=0.1)
        assert sampler(logits).tolist() == sampler(normalized(logits)).tolist() == [5002]


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_mlx_vlms_top_logprobs_are_in_the_order_of_its_sort(dtype):
    lowest = mx.finfo(dtype).min
    logprobs = mx.array(
        [[lowest, -INF, 0, 0.75 * lowest, -INF], [-INF, math.nan, -INF, -INF, -INF]]
    )
    batch = SimpleNamespace()
    vlm_top_logprobs._fill_in(batch, [logprobs.astype(dtype)], 5)
    assert batch._next_top_idx.tolist() == mx.argsort(logprobs)[:, ::-1].tolist()


@pytest.mark.parametrize("options", [{"top_k": 7}, {"top_p": 0.5}, {"min_p": 0.3}], ids=str)
def test_a_draw_reaches_the_hosts_tokens_among_16_bit_ties(options):
    # The fourth value passes min_p only as bfloat16 rounds it.
    row = mx.array([-4.0, -4.5, -4.5, -5.21875, -5.1875, -5.25] * 3, mx.bfloat16) + 0.03125
    logprobs = mx.tile(row, (2000, 1))
    assert_alike([lambda: sorted(set(lm_utils.make_sampler(4.0, **options)(logprobs).tolist()))])


def test_llada2_splits_a_tie_at_top_p_by_id():
    llada2 = tiny_models.llada2().language_model
    logits = mx.tile(mx.array([1, 2, 1, 1, 0, 1], mx.bfloat16), (500, 1))

    def drawn():
        ids, confidence = llada2._sample_with_temperature_topk_topp(logits, 1.0, 5, 0.6)
        return sorted(set(zip(ids.tolist(), confidence.round(3).tolist(), strict=True)))

    assert assert_alike([drawn]).served


def test_tiny_vocabularies_and_settings_out_of_range():
    llada2 = tiny_models.llada2().language_model
    shapes = (1, 0), (0, 4), (2, 1)
    calls = [
        lambda utils=utils, options=options, shape=shape: utils.make_sampler(**options)(
            mx.zeros(shape)
        )
        for utils in (lm_utils, vlm_utils)
        for options in ({}, {"temp": 1}, {"temp": 1, "top_k": 1}, {"temp": 1, "top_p": 0.5})
        for shape in shapes
    ]
    sure = mx.array([[0.0, -50.0, -99.0]])
    calls += [
        lambda options=options: lm_utils.make_sampler(**{"temp": 1.0} | options)(sure)
        for options in ({"temp": -1.0}, {"min_p": 2.0}, {"top_k": 2.0}, {"top_k": -1, "top_p": 7})
    ]
    calls += [
        lambda: llada2._sample_with_temperature_topk_topp(sure, -1.0)[0],
        lambda: llada2._sample_with_temperature_topk_topp(mx.zeros((1, 0)))[0],
        lambda: diffusion._diffusion_sample_canvas(mx.zeros((1, 0)), mx.int32, 1.0),
    ]
    assert_alike(calls)
