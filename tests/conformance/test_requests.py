"""What a request to a server may ask for: a bias, two more penalties, and a grammar's mask."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import token_probabilities, token_stats

from .arrays import INF, NAN, assert_same, assert_values, each_float_type, to_mlx, to_numpy
from .logits import assert_describes, checked_stats, expected_for, varied_logits
from .test_filters import check_cutoff

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.numerics]


def bitmask(flags, dtype=np.int32):
    padded = np.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(0, -flags.shape[-1] % 32)])
    return mx.array(np.packbits(padded, axis=-1, bitorder="little").view(dtype))


def test_the_edits_apply_in_the_order_of_mlx_lm():
    options = {
        "logit_bias": {0: -3.0, 1: 3.0, 3: 1.0},
        "recent_ids": [0, 1, 1, 2, 1],
        "repetition_penalty": 2,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.25,
    }
    # (1 - 3) * 2 - 0.75, (-1 + 3) / 2 - 1.25, 4 / 2 - 0.75, and only the bias.
    edited = np.exp([-4.75, -0.25, 1.25, 1.0, 0.0])
    found = token_probabilities(to_mlx([1.0, -1, 4, 0, 0]), **options)
    assert_values(found, edited / edited.sum(), 2e-5)


@each_float_type
def test_every_option_at_once_across_tiles(dtype):
    vocab, rng = 8200, np.random.default_rng(0)
    logits = varied_logits(vocab, dtype)
    best = mx.argsort(-logits, axis=-1)[:, :3].tolist()
    crowded = [*range(2030, 2100), 0, vocab - 1]
    options = {
        "allowed": bitmask(rng.random((12, vocab)) < np.linspace(0.05, 1, 12)[:, None]),
        "suppress_ids": [ids[0] for ids in best[::3]],
        "logit_bias": {token: float(rng.integers(-8, 9)) for token in [*crowded[::2], *best[1]]},
        "recent_ids": to_mlx([[*ids, *rng.choice(crowded, 200), -1] for ids in best]),
        "repetition_penalty": 2,
        "presence_penalty": 0.5,
        "frequency_penalty": -0.25,
    }
    checked_stats(logits, **options)
    check_cutoff(logits, top_k=60, top_p=0.9, softcap=30.0, temperature=0.8, **options)


def test_generated_ids_take_the_presence_and_frequency_penalties():
    def edited(**lists):
        options = {"repetition_penalty": 2, "frequency_penalty": 1, "recent_ids": [0, 0, 1]}
        found = mx.log(token_probabilities(mx.full(4, 4.0), **options, **lists))
        return found + 4 - found[3]

    assert_values(edited(generated_ids=[1]), [2, 1, 4, 4], 1e-4)
    assert_values(edited(generated_ids=[]), [2, 2, 4, 4], 1e-4)
    assert_values(edited(), [0, 1, 4, 4], 1e-4)
    checked_stats(varied_logits(70), generated_ids=[3, 3, 69], presence_penalty=9.0)


def test_long_histories_of_repeated_and_of_distinct_ids():
    vocab, rng = 20000, np.random.default_rng(0)
    ids = np.stack([vocab ** rng.random(6000), rng.permutation(9000)[:6000]]).astype(np.int32)
    ids[:, 5000:] = -1
    options = {"recent_ids": to_mlx(ids[::-1].copy()), "generated_ids": to_mlx(ids)}
    options |= {"repetition_penalty": 2, "frequency_penalty": 1 / 64, "logit_bias": {1: 2, 9000: 1}}
    logits = varied_logits(vocab, names=["normal", "flat"])
    expected = expected_for(logits, **options).probabilities
    assert_values(token_probabilities(logits, **options), expected, 1e-30, 2e-4)


def test_a_bias_acts_on_the_capped_logit():
    logits, options = to_mlx([115.0, 14, 12, -20]), {"softcap": 30.0}
    for bias, best in (({0: -100}, 1), ({3: 100}, 3)):
        stats = checked_stats(logits[None], logit_bias=bias, **options)
        assert stats.greedy_ids.item() == best
    assert token_probabilities(logits, logit_bias={0: -100}, **options)[0] < 1e-30
    assert token_probabilities(logits, logit_bias={3: 100}, **options)[3] > 1 - 1e-6


@pytest.mark.parametrize("bias", [None, {0: 1.0}], ids=["plain", "biased"])
def test_where_the_cap_makes_a_tie_the_higher_logit_wins(bias):
    logits = np.zeros((2, 5000), np.float32)
    logits[:, [7, 2500, 2600, 4999]] = [[800, 900, 900, 850], [800, 700, 900, INF]]
    stats = token_stats(to_mlx(logits), softcap=30.0, logit_bias=bias, temperature=0)
    assert stats.greedy_ids.tolist() == stats.sampled_ids.tolist() == [2500, 4999]


def test_under_a_softcap_a_row_without_penalties_is_as_it_is_alone():
    logits, options = 20 * varied_logits(2100)[:2], {"softcap": 5.0, "top_k": 3}
    lists = {"recent_ids": [1, 2], "presence_penalty": mx.array([0.0, 1.0])}
    together = token_probabilities(logits, **options, **lists)
    assert_same(together[0], token_probabilities(logits[0], **options))


def test_the_greedy_id_of_a_row_with_a_nan_is_that_of_argmax():
    logits = np.full((2, 10004), -INF, np.float32)
    logits[:, [5002, 9000]], logits[1, 3] = NAN, 1
    assert token_stats(to_mlx(logits), temperature=0).greedy_ids.tolist() == [5002, 5002]


@pytest.mark.only_on("fallback")
def test_a_flag_for_each_token_is_not_taken_for_a_bitmask():
    for vocab, words in ((2, 2), (6, 6), (50, 64), (50, 48), (32064, 32000)):
        with pytest.raises(ValueError, match=rf"allowed has {words} words for {vocab} tokens"):
            token_stats(mx.zeros(vocab), allowed=mx.ones(words, mx.int32))
    # Masks of a padded vocabulary, or of a tokenizer that is far larger than a test's model.
    for vocab, words in ((1, 1), (2, 1), (6, 4), (50, 8), (50, 4748)):
        assert token_stats(mx.zeros(vocab), allowed=mx.ones(words, mx.int32)).entropy < 1


def test_a_bias_by_row_with_padding_and_repeats():
    logits = varied_logits(70)[:3]
    ids, biases = mx.array([[5, 69, 5], [-1, -1, -1], [0, 70, -1]]), mx.array([[9.0, 7, 2]] * 3)
    stats = token_stats(logits, logit_bias=(ids, biases), temperature=0)
    for row, bias in enumerate([{5: 11.0, 69: 7.0}, {}, {0: 9.0}]):
        own = type(stats)(*(x[row : row + 1] for x in stats))
        assert_describes(own, expected_for(logits[row : row + 1], logit_bias=bias))
    shared = token_stats(logits, logit_bias=(ids[0], biases[0]), temperature=0)
    assert_describes(shared, expected_for(logits, logit_bias={5: 11.0, 69: 7.0}))


def test_a_bias_of_minus_infinity_bars_a_token_and_a_nan_spoils_its_row():
    logits = to_mlx([[5.0, 1, 1]] * 2)
    assert_values(token_probabilities(logits, logit_bias={0: -INF}), [[0, 0.5, 0.5]] * 2, 1e-6)
    stats = token_stats(logits, logit_bias=(mx.array([[1], [1]]), mx.array([[NAN], [1.0]])))
    assert mx.isnan(stats.entropy).tolist() == [True, False]


def test_a_bias_does_not_bring_back_a_barred_token():
    options = {"suppress_ids": [0], "allowed": mx.array([0b1101]), "logit_bias": {0: 99, 1: 99}}
    assert_values(token_probabilities(mx.zeros(4), **options), [0, 0, 0.5, 0.5], 1e-6)


def test_recent_ids_for_each_position():
    logits, recent = varied_logits(40).reshape(3, 4, 40), mx.arange(24).reshape(3, 4, 2) // 3
    penalty = mx.array([1.0, 2, 3])
    found = token_probabilities(logits, recent_ids=recent, frequency_penalty=penalty)
    for row, position in np.ndindex(3, 4):
        options = {"recent_ids": recent[row, position], "frequency_penalty": penalty[row].item()}
        expected = expected_for(logits[row, position][None], **options).probabilities[0]
        assert_values(found[row, position], expected, 2e-5)


@pytest.mark.parametrize("leading", [(), (1,), (3,), (3, 4)], ids=str)
@pytest.mark.parametrize("covered", [64, 2100, 2400], ids="{}-bits".format)
def test_a_mask_for_all_for_each_row_or_for_each_position(leading, covered):
    flags = np.random.default_rng(0).random((*leading, covered)) < 0.5
    logits = varied_logits(2100).reshape(3, 4, -1)
    checked_stats(logits, allowed=bitmask(flags))
    assert_same(
        token_probabilities(logits, allowed=to_numpy(bitmask(flags, np.uint32))),
        token_probabilities(logits, allowed=bitmask(flags)),
    )


def test_a_mask_hides_a_nan_and_can_leave_one_token_or_none():
    logits = to_mlx([[NAN, INF, 2, 3]] * 4)
    stats = checked_stats(logits, allowed=mx.array([[0b1100], [0b0100], [0], [0b0101]]))
    assert mx.isnan(stats.entropy).tolist() == [False, False, True, True]
    assert (stats.sampled_ids[1].item(), stats.sampled_confidence[1].item()) == (2, 1)


def test_gradients_reach_the_logits_and_the_bias_once(backend):
    ids, recent = mx.array([1, 2]), [1, 1, 1]

    def normalizer(logits, biases):
        options = {"logit_bias": (ids, biases), "recent_ids": recent, "repetition_penalty": 2}
        return token_stats(logits, temperature=0, **options).log_normalizer

    with backend.traced():
        by_logit, by_bias = mx.grad(normalizer, (0, 1))(
            mx.array([0.0, 1, 0, 0]), mx.array([1.0, 0])
        )
    p = np.exp([0, 1, 0, 0]) / np.exp([0, 1, 0, 0]).sum()
    assert_values(by_logit, p * [1, 0.5, 1, 1], 1e-5)
    assert_values(by_bias, [p[1] / 2, p[2]], 1e-5)
