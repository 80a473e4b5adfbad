"""Invalid options raise before any launch, and name the argument."""

import re
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest

import mlx_commit
from mlx_commit import (
    CommitPolicy,
    CommitState,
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
)
from tests.conformance.arrays import INF, NAN, assert_same
from tests.conformance.canvases import random_step

pytestmark = pytest.mark.only_on("fallback")

LOGITS = mx.zeros((2, 3, 10))
# Valid, and each needs a launch of its own, which must not start before the checks end.
FILTERS = {"suppress_ids": [0], "repetition_penalty": 2, "recent_ids": [1], "top_k": 3}
SHARED_OPTIONS = {
    "temperature": [-1, NAN, -INF, "1", None, [1, 1], np.ones(2), mx.ones(3), mx.ones((2, 3))],
    "softcap": [0, -30, NAN, INF, "30", mx.array(30.0), 10**400],
    "suppress_ids": [[10], [-1], [0.5], "ab", range(10), mx.ones(2), mx.ones((3, 2), mx.int32)],
    "repetition_penalty": [0, -1, NAN, INF, "2"],
    "recent_ids": [None, [10], [-1], [[1], [2]], mx.ones(2), mx.ones((3, 2), mx.int32)],
    "generated_ids": [[10], mx.ones(2), mx.ones((3, 2), mx.int32)],
    "top_k": [-1, 2.5, True, "3", mx.ones(2), mx.ones(3, mx.int32)],
    "top_p": [0, -0.1, 1.01, NAN, mx.ones(3), [0.5, 0.5]],
    "min_p": [-0.1, 1.01, NAN, mx.zeros((2, 3))],
    "presence_penalty": [NAN, INF, "1", mx.ones(3)],
    "frequency_penalty": [NAN, -INF, 10**400],
    "logit_bias": [
        *({10: 1.0}, {"3": 1.0}, {3: NAN}, {3: INF}, {3: "1"}, [1.0], ([3], [1.0])),
        *((mx.ones(2), mx.ones(2)), (mx.array([1]), mx.ones(2)), mx.ones(10)),
    ],
    "allowed": [
        [1],
        mx.ones(10, mx.bool_),
        np.ones(1),
        mx.array(1),
        mx.ones((3, 1), mx.int32),
        mx.ones(10, mx.int32),
    ],
}
STATS_OPTIONS = {
    "key": [0, mx.zeros(2), mx.zeros(3, mx.uint32), mx.zeros((3, 2), mx.uint32), np.zeros(2, "u4")],
    "score_temperature": [-1, NAN, mx.ones(3)],
    "token_ids": [mx.zeros((2, 3)), mx.zeros(2, mx.int32), [[0] * 3] * 2],
}


@pytest.fixture
def refused(backend):
    @contextmanager
    def expect(name):
        with pytest.raises(ValueError, match=rf"(?<!\w){re.escape(name)}\b"):
            yield
        assert not backend.launches

    return expect


ARGUMENTS = {
    "token_stats": {},
    "token_probabilities": {},
    "top_two_margin": {},
    "sample_tokens": {},
    "top_tokens": {"n": 2},
    "token_logprobs": {"token_ids": mx.zeros((2, 3), mx.int32)},
    "expected_embedding": {"table": mx.ones((10, 4)), "resolution": 3},
    "head_stats": {"head": mx.eye(10)},
    "verify_drafts": {"draft_ids": mx.zeros((2, 2), mx.int32)},
}


@pytest.mark.parametrize("op", ARGUMENTS)
@pytest.mark.parametrize("name", SHARED_OPTIONS)
def test_options_of_logits(refused, op, name):
    for value in SHARED_OPTIONS[name]:
        with refused(name):
            getattr(mlx_commit, op)(LOGITS, **ARGUMENTS[op] | FILTERS | {name: value})


@pytest.mark.parametrize("name", STATS_OPTIONS)
def test_options_of_token_stats(refused, name):
    for value in STATS_OPTIONS[name]:
        with refused(name):
            token_stats(LOGITS, **FILTERS | {name: value})


@pytest.mark.parametrize("op", [token_stats, token_probabilities, top_two_margin])
def test_logits(refused, op):
    for logits in (mx.array(1.0), mx.zeros((2, 0)), mx.zeros(3, mx.int32), np.zeros(3), [1.0]):
        with refused("logits"):
            op(logits)


@pytest.mark.parametrize(
    ("op", "name", "values"),
    [
        ("top_tokens", "n", [-1, 2.0, None, 2**31]),
        ("token_logprobs", "token_ids", [mx.zeros((2, 3)), mx.zeros(2, mx.int32), [[0] * 3] * 2]),
        (
            "expected_embedding",
            "table",
            [mx.ones((9, 4)), mx.ones(10), mx.ones((10, 4), mx.uint32), np.ones((10, 4))],
        ),
        ("expected_embedding", "resolution", [0, 2.5, True]),
        ("head_stats", "head", [mx.ones((10, 4)), mx.ones(10), None]),
        (
            "verify_drafts",
            "draft_ids",
            [mx.zeros((2, 3), mx.int32), mx.zeros((2, 2)), [[0, 0]] * 2],
        ),
        (
            "verify_drafts",
            "draft_logits",
            [LOGITS, mx.zeros((2, 2, 0)), mx.zeros((2, 2, 10), mx.int32)],
        ),
        ("verify_drafts", "method", ["tree", None, []]),
        ("verify_drafts", "draft_temperature", [-1, "0", mx.ones(3)]),
        ("verify_drafts", "max_length", [-1, 2.0, mx.ones(2), mx.ones(3, mx.int32)]),
        ("sample_tokens", "top", [-1, 2.0, None]),
        ("verify_drafts", "stop_token_ids", ["</s>", mx.zeros((3, 1), mx.int32)]),
    ],
)
def test_the_arguments_that_one_op_has(refused, op, name, values):
    for value in values:
        with refused(name):
            getattr(mlx_commit, op)(LOGITS, **ARGUMENTS[op] | FILTERS | {name: value})


def test_dtype_of_probabilities(refused):
    for dtype in (mx.int32, mx.float64, np.float32, "float16"):
        with refused("dtype"):
            token_probabilities(LOGITS, dtype=dtype, **FILTERS)


def test_numpy_numbers_and_any_iterable_of_ids_are_accepted():
    logits = mx.random.normal((2, 10), key=mx.random.key(0))
    from_numpy = {
        "temperature": np.float32(0.5),
        "suppress_ids": {np.int64(0)},
        "repetition_penalty": np.float64(2),
        "recent_ids": np.array([1]),
        "top_k": np.int32(3),
    }
    expected = token_probabilities(logits, temperature=0.5, **FILTERS)
    assert_same(token_probabilities(logits, **from_numpy), expected)


def test_arrays_of_commit_step(refused):
    stats, state, limits = random_step(2, 3)
    policy = CommitPolicy()
    for name in stats._fields[1:5]:
        with refused(f"stats.{name}"):
            commit_step(stats._replace(**{name: mx.ones((2, 4))}), state, policy)
    with refused("stats.sampled_ids"):
        commit_step(stats._replace(sampled_ids=stats.sampled_ids[0]), state, policy)
    for name in state._fields:
        with refused(f"state.{name}"):
            commit_step(stats, state._replace(**{name: mx.ones(3)}), policy)
    for name, array in limits.items():
        for value in (array[:1], array[None], array.tolist()):
            with refused(name):
                commit_step(stats, state, policy, **{name: value})


def test_commit_step_with_its_arguments_mixed_up(refused):
    stats, state, _ = random_step(2, 3)
    with refused("stats"):
        commit_step(LOGITS, state, CommitPolicy())
    with refused("state"):
        commit_step(stats, None, CommitPolicy())
    for policy in (Threshold(), {"failure_budget": 0.2}, CommitPolicy, [CommitPolicy()], [1, 2]):
        with refused("policy"):
            commit_step(stats, state, policy)


def test_none_for_a_required_array(refused):
    stats, state, _ = random_step(2, 3)
    with refused("stats.entropy"):
        commit_step(stats._replace(entropy=None), state, CommitPolicy())
    with refused("state.ponder_steps"):
        commit_step(stats, state._replace(ponder_steps=None), CommitPolicy())


def test_a_good_step_does_not_vouch_for_a_bad_one():
    stats, state, _ = random_step(2, 3)
    commit_step(stats, state, CommitPolicy())
    for wrong in (mx.ones((2, 4), mx.bool_), np.ones((2, 3), bool)):
        with pytest.raises(ValueError, match="valid_mask"):
            commit_step(stats, state, CommitPolicy(), valid_mask=wrong)


def test_size_of_the_initial_state(refused):
    with refused("batch"):
        CommitState.initial(-1, 4)
    with refused("canvas"):
        CommitState.initial(1, 4.0)


@pytest.mark.parametrize(
    ("rule", "name", "values"),
    [
        (Threshold, "threshold", [-0.1, 90, NAN]),
        (EntropyBound, "bound", [-1, NAN]),
        (Factor, "factor", [-1, NAN]),
        (Factor, "threshold", [1.1]),
        (CumulativeProduct, "threshold", [-0.1, 1.1]),
        (TopK, "k", [-1, 1.5, None]),
        (lambda by: TopK(1, by), "by", ["probability"]),
        (DraftMatch, "stop_token_ids", ["</s>", [0.5]]),
        (DraftMatch, "max_length", [0, 2.5]),
    ],
)
def test_settings_of_rules(refused, rule, name, values):
    for value in values:
        with refused(name):
            rule(**{name: value})


def test_inputs_of_rules(refused):
    scores, ids = mx.ones((2, 3)), mx.ones((2, 3), mx.int32)
    for name, rule, arguments in (
        ("proposal", Threshold(), [scores]),
        ("bound", EntropyBound(mx.ones(3)), [Proposal(entropy=scores)]),
        ("k", TopK(mx.ones(2)), [Proposal(confidence=scores)]),
        ("stop_token_ids", DraftMatch(ids.T), [Proposal(ids, draft_ids=ids)]),
        ("margin", TopK(1, by="margin"), [Proposal(confidence=scores)]),
        ("entropy", EntropyBound(), [Proposal(entropy=scores[0])]),
        ("candidates", Factor(), [Proposal(confidence=scores), mx.ones(3, mx.bool_)]),
        ("draft_ids", DraftMatch(), [Proposal(ids, draft_ids=ids[:, 1:])]),
        ("token_ids", DraftMatch(), [Proposal(scores, draft_ids=ids)]),
    ):
        with refused(name):
            rule(*arguments)


def test_the_drop_in_ops_name_their_arguments_too(refused):
    rates, ids, lengths = mx.ones((2, 3)), mx.ones((2, 3), mx.int32), mx.ones(2, mx.int32)
    with refused("valid_mask"):
        mlx_commit.prefix_failure_commit_lengths(rates, failure_budget=1, valid_mask=lengths)
    with refused("failure_budget"):
        mlx_commit.prefix_failure_commit_lengths(rates, failure_budget=0)
    with refused("positions"):
        mlx_commit.first_committed_token_lengths(ids, lengths, 1, positions=ids)


@pytest.mark.parametrize("op", ["fused_commit_confidence", "fused_commit_failure_rate"])
def test_an_unknown_keyword_of_confidence_names_the_op_and_mk1s_points_there(op):
    for name, hint in (("vocab_size", "compat.mk1"), ("keep_nan", "keep_nan"), ("power", "power")):
        with pytest.raises(TypeError, match=f"{op}.*{hint}"):
            getattr(mlx_commit, op)(mx.ones(2), mx.ones(2), **{name: 1})
