"""Settings that differ by row: each row gets what it would get alone, in no more launches."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import (
    CommitPolicy,
    CumulativeProduct,
    DraftMatch,
    EntropyBound,
    Factor,
    Proposal,
    Threshold,
    TopK,
    commit_step,
    token_probabilities,
    token_stats,
    top_two_margin,
    verify_drafts,
)

from .arrays import INF, NAN, assert_same, leaves, to_mlx
from .backends import about_types
from .canvases import random_step
from .logits import assert_describes, checked_stats, expected_for, varied_logits
from .test_commit_step import checked_step
from .test_rules import random_proposal

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.numerics]

VOCAB = 2100
NUMBERS = {
    "temperature": [1, 0.7, 0, 2, 1, 0.5],
    "top_k": [0, 5, 40, 0, VOCAB + 1, 300],
    "top_p": [1, 0.9, 1, 0.5, 1, 0.97],
    "min_p": [0, 0, 0.1, 0, 1, 0.001],
    "repetition_penalty": [1, 2, 1, 0.5, 1, 2],
    "presence_penalty": [0, 0.5, 0, -1, 0, 0],
    "frequency_penalty": [0, 0, 0.25, 0.5, 0, 0],
}
BAD_NUMBERS = {
    "temperature": [-1, NAN],
    "top_k": [-1, -(2**31)],
    "top_p": [0, 1.5, NAN],
    "min_p": [-0.1, 1.5, NAN],
    "repetition_penalty": [0, -1, INF, NAN],
    "presence_penalty": [INF, NAN],
    "frequency_penalty": [-INF, NAN],
}


def rows(result, part):
    return [x[part] for x in leaves(result)]


def mixed_batch():
    """Logits, options by row, and the options of each row alone."""
    logits = varied_logits(VOCAB).reshape(6, 2, VOCAB)
    best = mx.argsort(-logits[:, 0], axis=-1)[:, :4].tolist()
    lists = {
        "suppress_ids": [ids[: row % 3] for row, ids in enumerate(best)],
        "recent_ids": [[*ids[1:], ids[2]][: row + 1] for row, ids in enumerate(best)],
    }
    padded = {name: [ids + [-1] * (4 - len(ids)) for ids in x] for name, x in lists.items()}
    together = {name: mx.array(values) for name, values in (NUMBERS | padded).items()}
    alone = [{name: x[row] for name, x in (NUMBERS | lists).items()} for row in range(6)]
    return logits, together, alone


def test_a_mixed_batch_is_right_and_is_its_rows_alone(backend):
    logits, together, alone = mixed_batch()
    keys = mx.random.split(mx.random.key(0), 6)
    stats = token_stats(logits, key=keys, **together)
    assert backend.launches == ["mark_tokens", "find_cutoff", "token_stats"]
    for row, options in enumerate(alone):
        part = slice(row, row + 1)
        own = type(stats)(*rows(stats, part))
        assert_describes(own, expected_for(logits[part], **options))
        assert_same(own, token_stats(logits[part], key=keys[part], **options))


@pytest.mark.parametrize("op", [token_probabilities, top_two_margin])
def test_the_other_ops_take_a_mixed_batch(op):
    logits, together, alone = mixed_batch()
    expected = [op(logits[row : row + 1], **options) for row, options in enumerate(alone)]
    assert_same(op(logits, **together), mx.concatenate(expected), atol=2e-6)


@pytest.mark.parametrize("name", NUMBERS)
def test_one_array_beside_numbers(name):
    logits, together, alone = mixed_batch()
    stats = token_stats(logits, key=mx.random.key(0), **alone[1] | {name: together[name]})
    for row in range(6):
        expected = expected_for(logits[row : row + 1], **alone[1] | {name: NUMBERS[name][row]})
        assert_describes(type(stats)(*rows(stats, slice(row, row + 1))), expected)


@pytest.mark.parametrize("name", BAD_NUMBERS)
@pytest.mark.parametrize("recent_ids", [[3], []], ids=["recent", "none-recent"])
def test_a_bad_entry_spoils_its_row_alone(name, recent_ids):
    values = [NUMBERS[name][1], *BAD_NUMBERS[name]]
    logits = mx.random.normal((len(values), 2, 50), key=mx.random.key(0))
    keys = mx.random.split(mx.random.key(1), len(values))
    options = {"recent_ids": recent_ids, "suppress_ids": [3, 49]}
    for unfiltered, score_temperature in (False, None), (True, None), (True, 0.5):
        options |= {"score_unfiltered": unfiltered, "score_temperature": score_temperature}
        stats = token_stats(logits, key=keys, **options, **{name: mx.array(values)})
        alone = token_stats(logits[:1], key=keys[:1], **options, **{name: values[0]})
        assert_same(rows(stats, slice(1)), alone, atol=2e-6)
        assert all(mx.isnan(x[1:]).all() for x in stats if x.dtype == mx.float32)
        assert all(((x >= 0) & (x < 50)).all() for x in stats if x.dtype == mx.int32)
    spoiled = token_probabilities(logits, recent_ids=recent_ids, **{name: mx.array(values)})
    assert mx.isnan(spoiled).all(axis=(1, 2)).tolist() == [False] + [True] * (len(values) - 1)


@about_types
def test_a_bad_draft_temperature_spoils_its_row_even_where_drafts_count_as_certain():
    logits, ids = mx.zeros((3, 2, 50), mx.bfloat16), mx.zeros((3, 1), mx.int32)
    options = {"temperature": 0, "draft_temperature": mx.array([1, -1, NAN])}
    for draft_logits in (None, logits[:, :1]):
        assert verify_drafts(logits, ids, draft_logits, **options).lengths.tolist() == [2, 0, 0]


@pytest.mark.parametrize("dtype", [mx.uint8, mx.uint32, mx.int64], ids=str)
@about_types
def test_top_k_of_any_integer_type(dtype):
    logits = mx.random.normal((3, 50), key=mx.random.key(0))
    kept = token_probabilities(logits, top_k=mx.array([2, 0, mx.iinfo(dtype).max], dtype)) > 0
    assert kept.sum(axis=1).tolist() == [2, 50, 50]


@pytest.mark.parametrize("score_temperature", [None, 1.0])
@pytest.mark.parametrize("temperature", [0, 0.6])
def test_score_unfiltered_draws_from_what_is_left_and_reports_the_whole(
    temperature, score_temperature
):
    logits, key = varied_logits(600), mx.random.key(0)
    options = {"temperature": temperature, "top_k": 3, "min_p": 0.2, "suppress_ids": [599]}
    scoring = {"score_unfiltered": True, "score_temperature": score_temperature}
    stats = checked_stats(logits, **scoring, **options)
    filtered = token_stats(logits, key=key, **options)
    assert_same(stats.sampled_ids, filtered.sampled_ids)
    assert stats.greedy_confidence[1] < 0.01 < filtered.greedy_confidence[1]


POLICIES = [
    CommitPolicy(),
    CommitPolicy(failure_budget=0.6, stop_token_ids=[106], max_ponder_steps=1),
    CommitPolicy(
        stagnation_threshold=1,
        min_progress=0.0503,
        stop_token_ids=(1, 106, 50, 51),
        progress_resets_stagnation=True,
    ),
    CommitPolicy(top_k=5, min_p=0.1, eps=1e-3, entropy_weight=0.3, max_ponder_steps=None),
    CommitPolicy(confidence_power=0.5, target_confidence=0.7, jump_failure_budget=0.4),
]


def test_a_policy_for_each_row(backend):
    stats, state, limits = random_step(60, 21)
    together = commit_step(stats, state, POLICIES * 12, **limits)
    assert backend.launches == ["commit_step"]
    assert len(set(together[0].reasons.tolist())) == 4
    for first, policy in enumerate(POLICIES):
        part = slice(first, None, len(POLICIES))
        own = type(stats)(*rows(stats, part)), type(state)(*rows(state, part))
        alone = checked_step(*own, policy, **{name: x[part] for name, x in limits.items()})
        assert_same(rows(together, part), alone, atol=2e-7)


def test_a_row_without_stop_ids_stops_at_no_padding():
    stats, state, _ = random_step(2, 4)
    ids = mx.array([[0, -1, 7, 9]] * 2)
    sure = stats._replace(sampled_ids=ids, sampled_confidence=mx.ones((2, 4)), entropy=0 * ids)
    decision, _ = commit_step(sure, state, [CommitPolicy(), CommitPolicy(stop_token_ids=[7, 8])])
    assert decision.commit_lengths.tolist() == [4, 3]


RULES = [
    (Threshold(), {"threshold": [0, 0.5, 0.99, 1]}, [-0.1, 1.1, NAN]),
    (Threshold(strict=True, at_least_one=False), {"threshold": [0, 0.5, 0.99, 1]}, [NAN]),
    (EntropyBound(), {"bound": [0, 0.1, 2.5, 90]}, [-1, NAN]),
    (Factor(), {"factor": [0, 1, 3.3, 9], "threshold": [0, 0.9, 0.7, 0]}, [-1, NAN]),
    (CumulativeProduct(), {"threshold": [0, 0.3, 0.9, 1]}, [-1, 1.1, NAN]),
    (TopK(1, by="entropy"), {"k": [0, 1, 5, 300]}, [-1]),
    (DraftMatch(), {"max_length": [1, 2, 9, 2**31 - 1]}, [0, -1]),
]


@pytest.mark.parametrize(("rule", "numbers", "bad"), RULES, ids=[repr(x[0]) for x in RULES])
def test_a_rule_with_numbers_by_row(backend, rule, numbers, bad):
    proposal, candidates = random_proposal(48, 37)
    arrays = {name: mx.array(values * 12) for name, values in numbers.items()}
    together = dataclasses.replace(rule, **arrays)(proposal, candidates)
    assert len(backend.launches) == 1
    for first in range(4):
        alone = dataclasses.replace(rule, **{name: x[first] for name, x in numbers.items()})
        assert_same(together[first::4], alone(proposal, candidates)[first::4])

    name, values = next(iter(numbers.items()))
    proposal, _ = random_proposal(1 + len(bad), 9)
    accepted = dataclasses.replace(rule, **{name: mx.array([values[1], *bad])})(proposal)
    assert_same(accepted[0], dataclasses.replace(rule, **{name: values[1]})(proposal)[0])
    assert not accepted[1:].any()


def test_drafts_with_stop_ids_by_row():
    ids = to_mlx(np.tile([4, 5, 6, 7], (3, 1)))
    rule = DraftMatch(mx.array([[5, 6], [-1, -1], [6, -1]]))
    assert rule(Proposal(ids, draft_ids=ids)).sum(axis=1).tolist() == [2, 4, 3]
