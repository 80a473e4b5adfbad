"""Rules that accept nothing, rules combined, and rules that a user writes."""

import mlx.core as mx
import pytest

from mlx_commit import AcceptanceRule, EntropyBound, Proposal, Threshold, TopK
from mlx_commit.decoding import decode_masks

from .arrays import NAN

pytestmark = pytest.mark.usefixtures("backend")

PROPOSAL = Proposal(
    confidence=mx.array([[0.95, 0.2, 0.92, 0.5, 0.99], [0.1, NAN, 0.4, 0.3, 0.2]]),
    entropy=mx.array([[0.5, 0.0, 0.5, 0.0, 0.5], [1.0, 1, 1, 1, 1]]),
)
CANDIDATES = mx.array([[1, 1, 1, 1, 0]] * 2, mx.bool_)


def positions(rule, candidates=CANDIDATES):
    return [[i for i, x in enumerate(row) if x] for row in rule(PROPOSAL, candidates).tolist()]


def even(proposal, candidates):
    return mx.broadcast_to(mx.arange(candidates.shape[1]) % 2 == 0, candidates.shape)


class Calm(AcceptanceRule):
    needs = ("entropy",)

    def accept(self, proposal, candidates):
        return proposal.entropy < 0.25


def test_rules_that_may_accept_nothing():
    assert positions(TopK(0)) == [[], []]
    assert positions(TopK(mx.array([0, 2]))) == [[], [2, 3]]
    assert positions(Threshold(0.9)) == [[0, 2], [2]]
    assert positions(Threshold(0.9, at_least_one=False)) == [[0, 2], []]


def test_union_and_intersection():
    assert positions(Threshold(0.9) | TopK(3)) == [[0, 2, 3], [0, 2, 3]]
    assert positions(Threshold(0.9) & TopK(1)) == [[0], [2]]
    assert positions(Threshold(0.9) & EntropyBound(0.1)) == [[0], []]
    assert positions((TopK(1) | Calm()) & TopK(3)) == [[0, 3], [2]]
    assert (Threshold() | Calm() & TopK(1, by="margin")).needs == (
        "confidence",
        "entropy",
        "margin",
    )


def test_a_function_combines_from_either_side_and_keeps_to_the_candidates():
    assert positions(TopK(0) | even) == positions(even | TopK(0)) == [[0, 2]] * 2
    assert positions(even & Threshold(0.93), None) == [[0, 4], [2]]
    assert repr(even | TopK(1)).count("even") == 1


def test_a_subclass_overrides_public_methods_only():
    class Wary(Threshold):
        def accept(self, proposal, candidates):
            return super().accept(proposal, candidates) & (proposal.confidence > 0.93)

    class Called(AcceptanceRule):
        def __call__(self, proposal, candidates=None):
            return TopK(1)(proposal, candidates)

    assert positions(Calm()) == [[1, 3], []]
    assert positions(Wary(0.9)) == [[0], []]
    assert positions(Called() | Calm()) == [[0, 1, 3], [2]]


def test_mistakes_in_a_rule_are_named():
    with pytest.raises(ValueError, match=r"Calm.* needs entropy"):
        (TopK(1) | Calm())(Proposal(confidence=PROPOSAL.confidence))
    with pytest.raises(ValueError, match=r"returned must have shape \(2, 5\)"):
        (TopK(1) | (lambda proposal, candidates: candidates[0]))(PROPOSAL)
    with pytest.raises(NotImplementedError, match="must define accept"):
        AcceptanceRule()(PROPOSAL)
    for other in (0.9, TopK):
        with pytest.raises(TypeError, match="function of"):
            TopK(1) | other


@pytest.mark.only_on("fallback")
def test_a_loop_takes_a_function_and_gives_it_every_field():
    def widest_margin(proposal, candidates):
        return TopK(1, by="margin")(proposal, candidates)

    def model(_, holes):
        return mx.array([[0.0, hole, 0] for hole in holes])

    decoding = decode_masks(model, [1, 2, 2, 2], mask_id=2, commit=widest_margin)
    assert [step.accepted for step in decoding] == [(2,), (1,), (0,)]
