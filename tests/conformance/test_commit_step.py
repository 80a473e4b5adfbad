"""``commit_step`` against the failure rates, selection and reasons that it fuses."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest

import mlx_commit
from mlx_commit import CommitDecision, CommitPolicy, CommitState, commit_step, token_stats
from tests.oracle import policy as oracle

from .arrays import NAN, assert_fields, assert_same, assert_values, to_mlx, to_numpy
from .backends import about_types
from .canvases import SETTINGS, STOP_IDS, random_step

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.numerics]

LIMITS = {name: value for name, value in SETTINGS.items() if name != "stop_token_id"}
POLICY = CommitPolicy(stop_token_ids=STOP_IDS, **LIMITS)
CONFIDENCE_KEYWORDS = (
    "eps",
    "entropy_weight",
    "confidence_power",
    "top_k",
    "min_p",
    "target_confidence",
    "failure_budget",
)


def checked_step(stats, state, policy, **limits):
    decision, following = commit_step(stats, state, policy, **limits)

    batch, width = shape = stats.entropy.shape
    usable = ~np.isnan(to_numpy(stats.entropy))
    keywords = {name: getattr(policy, name) for name in CONFIDENCE_KEYWORDS}
    sampled_rate, greedy_rate = (
        np.where(usable, mlx_commit.fused_commit_failure_rate(p, stats.entropy, **keywords), 1)
        for p in (stats.sampled_confidence, stats.greedy_confidence)
    )
    canvas = oracle.Canvas(
        to_numpy(stats.sampled_ids),
        sampled_rate,
        to_numpy(state.failure_rate),
        to_numpy(stats.greedy_ids),
        greedy_rate,
        to_numpy(state.ponder_steps),
        to_numpy(state.stagnation_steps),
        np.array(limits.get("active_rows", [True] * batch)),
        np.array(limits.get("remaining_lengths", [width] * batch)),
        np.array(limits.get("valid_mask", np.ones(shape, bool))) & usable,
    )
    settings = {name: getattr(policy, name) for name in (*LIMITS, "jump_failure_budget")}
    settings["mk1"] = policy.progress_resets_stagnation
    expected = oracle.select(canvas, stop_token_id=policy.stop_token_ids, **settings)

    assert type(decision) is CommitDecision and type(following) is CommitState
    assert_fields(decision, expected)
    assert decision.reasons.dtype == mx.int32 and following.failure_rate.dtype == mx.float32
    shifted = oracle.shifted(sampled_rate, expected["commit_lengths"])
    assert_values(following.failure_rate, shifted, 5e-7)
    assert_same(following[1:], (decision.ponder_steps, decision.stagnation_steps))
    return decision, following


@pytest.mark.parametrize(
    "shape", [(1, 256), (7, 31), (8, 1), (8, 1025), (8, 5000), (150, 5), (60, 257)], ids=str
)
def test_step(shape):
    stats, state, limits = random_step(*shape)
    checked_step(stats, state, POLICY, **limits)


def test_the_random_rows_reach_every_reason():
    stats, state, limits = random_step(150, 5)
    assert set(commit_step(stats, state, POLICY, **limits)[0].reasons.tolist()) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "policy",
    [
        CommitPolicy(),
        CommitPolicy(failure_budget=0.6, jump_failure_budget=0.7, max_ponder_steps=1),
        CommitPolicy(stagnation_threshold=0, max_ponder_steps=None, stop_token_ids=range(16)),
        CommitPolicy(top_k=3, min_p=0.1, entropy_weight=0.5, max_ponder_steps=2),
        CommitPolicy(target_confidence=0.6, confidence_power=1.5, eps=1e-3, max_ponder_steps=2),
    ],
    ids=["defaults", "budgets", "stagnation", "caps", "bias"],
)
def test_policies_without_limits(policy):
    stats, state, _ = random_step(80, 19)
    checked_step(stats, state, policy)


def test_each_limit_alone():
    stats, state, limits = random_step(40, 19)
    for name, limit in limits.items():
        checked_step(stats, state, POLICY, **{name: limit})


@about_types
def test_other_dtypes_promote_as_in_the_selection():
    stats, state, limits = random_step(40, 19)
    stats = stats._replace(
        greedy_ids=stats.greedy_ids.astype(mx.uint32),
        sampled_confidence=stats.sampled_confidence.astype(mx.bfloat16),
        entropy=stats.entropy.astype(mx.float16),
    )
    limits["remaining_lengths"] = limits["remaining_lengths"].astype(mx.int64)
    decision, _ = checked_step(stats, state, POLICY, **limits)
    assert decision.commit_token_ids.dtype == decision.commit_lengths.dtype == mx.int64


def test_unusable_positions_count_as_invalid():
    stats, state, limits = random_step(150, 40)
    unusable = to_mlx(np.random.default_rng(0).random((150, 40)) < 0.04)
    floats = {n: x for n, x in stats._asdict().items() if not n.endswith("_ids")}
    stats = stats._replace(**{name: mx.where(unusable, NAN, x) for name, x in floats.items()})
    checked_step(stats, state, POLICY, **limits)
    checked_step(stats, state, POLICY)


def test_not_even_a_jump_commits_unusable_logits():
    logits = np.zeros((8, 8, 9))
    logits[np.arange(8), np.arange(8), 0] = NAN
    policy = CommitPolicy(max_ponder_steps=1, jump_failure_budget=100.0)
    stats = token_stats(to_mlx(logits), key=mx.random.key(0))
    decision, state = checked_step(stats, CommitState.initial(8, 8), policy)
    assert decision.commit_lengths.tolist() == list(range(8))
    assert state.failure_rate[:, 0].tolist() == [1.0] * 8


def test_a_row_that_does_not_improve_jumps_on_the_twelfth_step():
    stats = token_stats(mx.zeros((8, 8, 9)), key=mx.random.key(0))
    state, reasons = CommitState.initial(8, 8), []
    for _ in range(13):
        decision, state = checked_step(stats, state, CommitPolicy())
        reasons.append(decision.reasons[0].item())
    assert reasons == [oracle.NONE] * 11 + [oracle.FORCED_JUMP, oracle.NONE]


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)], ids=str)
def test_nothing_to_decide(shape):
    stats = token_stats(mx.zeros((*shape, 5)))
    decision, state = commit_step(stats, CommitState.initial(*shape), POLICY)
    assert decision.commit_lengths.tolist() == decision.reasons.tolist() == [0] * shape[0]
    assert decision.commit_token_ids.shape == state.failure_rate.shape == shape


def test_the_stagnation_rule_of_mk1():
    stats, state, limits = random_step(150, 5)
    older = dataclasses.replace(POLICY, progress_resets_stagnation=True)
    decisions = [checked_step(stats, state, policy, **limits)[0] for policy in (POLICY, older)]
    assert decisions[0].stagnation_steps.tolist() != decisions[1].stagnation_steps.tolist()


@pytest.mark.only_on("fallback", "native", "simulated", "gpu")
def test_vmap_returns_both_sets_of_counters_on_any_axis():
    stats = token_stats(mx.zeros((2, 4, 9)), temperature=0)

    def step(ponder):
        state = CommitState.initial(2, 4)._replace(ponder_steps=ponder)
        decision, state = commit_step(stats, state, CommitPolicy())
        return [x for both in (decision, state) for x in (both.ponder_steps, both.stagnation_steps)]

    ponder = mx.arange(6).reshape(3, 2)
    wanted = [(ponder.T + 1).tolist(), [[1] * 3] * 2]
    assert [x.tolist() for x in mx.vmap(step, out_axes=1)(ponder)] == 2 * wanted


def test_the_state_has_counters_of_its_own():
    stats, state, limits = random_step(8, 9)
    decision, state = commit_step(stats, state, POLICY, **limits)
    counted = decision.ponder_steps.tolist()
    state.ponder_steps[:] = -1
    assert decision.ponder_steps.tolist() == counted


def test_both_copies_of_the_counters_survive_vmap(backend):
    stats, state, limits = random_step(8, 9)

    def counters(ponder):
        decision, after = commit_step(stats, state._replace(ponder_steps=ponder), POLICY, **limits)
        return decision.ponder_steps, after.ponder_steps

    ponders = mx.stack([state.ponder_steps + i for i in range(3)])
    expected = mx.stack([counters(ponder)[0] for ponder in ponders], axis=1)
    with backend.rare_form(backend.eager):
        assert_same(mx.vmap(counters, out_axes=1)(ponders), (expected, expected))
