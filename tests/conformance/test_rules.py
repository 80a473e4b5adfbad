"""The acceptance rules."""

from dataclasses import asdict

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit import (
    CumulativeProduct,
    DraftMatch,
    EntropyBound,
    Factor,
    Proposal,
    Threshold,
    TopK,
    token_stats,
)
from tests.oracle import acceptance as oracle

from .arrays import INF, NAN, assert_same, assert_values, to_mlx, to_numpy
from .backends import about_types
from .logits import varied_logits

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.numerics]

ORACLES = {
    Threshold: oracle.threshold,
    EntropyBound: oracle.entropy_bound,
    Factor: oracle.factor,
    CumulativeProduct: oracle.cumulative_product,
    TopK: oracle.top_k,
    DraftMatch: oracle.draft_match,
}
RULES = [
    Threshold(),
    Threshold(0.5, strict=True),
    EntropyBound(),
    EntropyBound(2.5),
    Factor(),
    Factor(3.3, threshold=0.7),
    CumulativeProduct(),
    CumulativeProduct(0.3),
    TopK(1),
    TopK(5, by="margin"),
    TopK(300, by="entropy"),
    DraftMatch(),
    DraftMatch(stop_token_ids=(0, 7), max_length=290),
]
MAY_ACCEPT_NOTHING = [TopK(0), Threshold(0.99, at_least_one=False)]
SCORE_RULES = [rule for rule in RULES if not isinstance(rule, DraftMatch)]


def random_proposal(batch, width, dtype=mx.float32):
    """Scores lie on a grid, so that there are many ties and sums of them are exact."""
    rng = np.random.default_rng([batch, width])
    shape = batch, width

    def per_row(*choices):
        return rng.choice(choices, (batch, 1))

    doubt = np.floor(rng.random(shape) ** per_row(1, 4) * per_row(4, 64, 4096)) / 4096
    doubt[rng.random(shape) < per_row(0, 0, 0, 0.2)] = NAN
    tokens = rng.integers(0, 2 * width + 8, shape, np.int32)
    drafts = np.where(rng.random(shape) < per_row(0, 1, 4) / width, -1, tokens)
    scores = (to_mlx(x, dtype) for x in (1 - doubt, doubt * 4, 1 - doubt[:, ::-1]))
    candidates = rng.random(shape) < per_row(0, 0.1, 0.7, 0.7, 1, 1)
    return Proposal(to_mlx(tokens), *scores, to_mlx(drafts)), to_mlx(candidates)


def check(rule, proposal, candidates=None):
    accepted = rule(proposal, candidates)
    assert accepted.dtype == mx.bool_
    mask = np.ones(accepted.shape, bool) if candidates is None else to_numpy(candidates)
    inputs = [to_numpy(getattr(proposal, name)) for name in rule.needs]
    assert_values(accepted, ORACLES[type(rule)](*inputs, mask, **asdict(rule)), name=repr(rule))
    if rule not in MAY_ACCEPT_NOTHING:
        assert accepted.any(axis=1).tolist() == mask.any(axis=1).tolist()


def accepted_in(rule, row, candidates=None):
    """The positions accepted in one row of scores."""
    scores = to_mlx([row] * 8, mx.float32)
    mask = candidates and to_mlx([candidates] * 8, mx.bool_)
    accepted = rule(Proposal(**{rule.needs[0]: scores}), mask)
    return np.flatnonzero(to_numpy(accepted)[0]).tolist()


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_rule(rule):
    for shape in ((8, 1), (60, 7), (30, 33), (12, 257)):
        check(rule, *random_proposal(*shape))
    check(rule, random_proposal(30, 32)[0])


@pytest.mark.parametrize("width", [1025, 2040, 2100])
def test_long_canvases(backend, width):
    proposal, candidates = random_proposal(4, width)
    candidates |= mx.arange(width) % 3 > 0
    for rule in (Threshold(), EntropyBound(2.5), Factor(3.3), TopK(1000), RULES[-1], DraftMatch()):
        # Past about 2040 positions, a GPU leaves ranking to pure MLX.
        is_ranked = not isinstance(rule, Threshold | DraftMatch)
        with backend.rare_form(is_ranked and width > 2040 and backend.name != "cpu"):
            check(rule, proposal, candidates)


def test_a_single_short_row():
    proposal, _ = random_proposal(1, 7)
    for rule in (Threshold(), Factor(), DraftMatch()):
        check(rule, proposal, to_mlx([[False, True, True, False, True, True, True]]))


@pytest.mark.parametrize("rule", [Threshold(), TopK(5)], ids=repr)
@about_types
def test_narrow_floats(rule):
    for dtype in (mx.bfloat16, mx.float16):
        check(rule, *random_proposal(30, 33, dtype))


def test_boundaries_are_inclusive():
    assert accepted_in(Threshold(0.9), [0.9, 0.95, 0.89]) == [0, 1]
    assert accepted_in(Threshold(0.9, strict=True), [0.9, 0.95, 0.89]) == [1]
    # Only the earlier entropies count, so the one that breaks the bound is still taken.
    assert accepted_in(EntropyBound(0.75), [9, 0.5, 8, 0.25]) == [1, 2, 3]
    assert accepted_in(CumulativeProduct(0.375), [0.5, 0.25, 0.75]) == [0, 2]
    assert accepted_in(Factor(1.0), [0.75, 0.75, 0.75, 0.75]) == [0, 1, 2]
    assert accepted_in(Factor(8.0, threshold=0.5), [0.5, 0.25, 0.75]) == [0, 2]


def test_ties_go_to_the_lowest_position():
    for rule in (Threshold(), Factor(), CumulativeProduct(), EntropyBound(), TopK(1)):
        assert accepted_in(rule, [0.5] * 70, [False] * 33 + [True] * 37) == [33]
    assert accepted_in(TopK(2), [-0.0, 0.0, -0.0, 0.0]) == [0, 1]
    assert accepted_in(TopK(2, by="entropy"), [0.0, -0.0, 0.0, -0.0]) == [0, 1]


@pytest.mark.parametrize("rule", SCORE_RULES, ids=repr)
def test_nan_is_accepted_only_when_nothing_else_can_be(rule):
    worst = INF if rule.needs == ("entropy",) else -INF
    rows = to_mlx([[NAN, worst, NAN], [NAN, NAN, NAN], [1, NAN, NAN], [1, 1, 1]])
    candidates = to_mlx([[1, 1, 1], [1, 1, 1], [0, 0, 1], [0, 0, 0]], mx.bool_)
    accepted = rule(Proposal(**{rule.needs[0]: rows}), candidates)
    assert_values(accepted, np.array([[0, 1, 0], [1, 0, 0], [0, 0, 1], [0, 0, 0]], bool))


def test_draft_match():
    tokens = to_mlx([[5, 6, 7, 8]] * 4, mx.uint32)
    drafts = to_mlx([[5, 6, 7, -1], [5, 0, 7, -1], [0, 6, 7, -1], [5, 6, 7, 8]], mx.int64)

    def lengths(**options):
        return DraftMatch(**options)(Proposal(tokens, draft_ids=drafts)).sum(axis=1).tolist()

    assert lengths() == [4, 2, 1, 4]
    assert lengths(stop_token_ids=(7, 2**32 + 5)) == [3, 2, 1, 3]
    assert lengths(max_length=2) == [2, 2, 1, 2]


def test_statistics_are_a_proposal_of_their_sampled_tokens():
    stats = token_stats(varied_logits(9).reshape(2, 6, 9), key=mx.random.key(0))
    proposal = Proposal(confidence=stats.sampled_confidence, entropy=stats.entropy)
    for rule in (Threshold(0.3), EntropyBound(2.0)):
        assert_same(rule(stats), rule(proposal))


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)], ids=str)
def test_nothing_to_accept(shape):
    ids, scores = mx.zeros(shape, mx.int32), mx.zeros(shape)
    for rule in RULES:
        assert_same(rule(Proposal(ids, scores, scores, scores, ids)), mx.zeros(shape, mx.bool_))


@pytest.mark.parametrize("rule", MAY_ACCEPT_NOTHING, ids=repr)
def test_rules_that_may_accept_nothing(rule):
    check(rule, *random_proposal(40, 33))
