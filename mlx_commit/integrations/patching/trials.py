"""Small inputs for a host's function and its replacement, and what counts as the same result."""

import inspect
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_commit.integrations.patching.hook import Function

# No two are equal, and no sum of the largest lies near a `top_p` that a trial uses.
_PROBABILITIES = 0.06, 0.3, 0.03, 0.2, 0.15, 0.04, 0.12, 0.1
VOCAB = len(_PROBABILITIES)
_DRAWS = 4096
_FREQUENCY_TOLERANCE = 0.055  # Five standard deviations of a difference between two samples.
_VALUE_TOLERANCE = 1e-4


class TrialDraws(NamedTuple):
    """Tokens drawn from :func:`repeated` rows. Two samplers agree on their frequencies alone."""

    ids: mx.array
    confidence: mx.array | None = None


def logprobs() -> mx.array:
    """``[3, VOCAB]``, from unsure to sure, with another best token in each row."""
    row = mx.log(mx.array(_PROBABILITIES))
    logits = mx.stack([row, 2 * mx.roll(row, 1), 4 * mx.roll(row, 3)])
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def repeated(temperature: float = 1.0) -> mx.array:
    """Many equal rows, in which every token is likely to be drawn at this temperature."""
    row = temperature * logprobs()[0]
    return mx.tile(row - mx.logsumexp(row), (_DRAWS, 1))


def logits_favouring(ids: mx.array) -> mx.array:
    """A row for each id, in which that token, modulo ``VOCAB``, is the best."""
    descending = mx.log(mx.array(sorted(_PROBABILITIES, reverse=True)))
    return descending[(mx.arange(VOCAB) - ids[..., None] % VOCAB + VOCAB) % VOCAB]


def if_taken(function: Function, **arguments: Any) -> dict[str, Any]:
    """Those of the arguments that this release of the function has."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


def agree(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, TrialDraws):
        (their_counts, their_facts), (our_counts, our_facts) = _tally(theirs), _tally(ours)
        gap = mx.abs(their_counts - our_counts).max() / theirs.ids.size
        return bool(gap < _FREQUENCY_TOLERANCE) and agree(their_facts, our_facts)
    if type(theirs) is not type(ours):
        return False
    if isinstance(theirs, list | tuple):
        return len(theirs) == len(ours) and all(map(agree, theirs, ours))
    if isinstance(theirs, mx.array):
        alike = (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
        return alike and bool(mx.allclose(theirs, ours, atol=_VALUE_TOLERANCE))
    return bool(theirs == ours)


def _tally(draws: TrialDraws) -> tuple[mx.array, list[Any]]:
    """How often each token was drawn, and what must not depend on chance."""
    hits = draws.ids.reshape(-1, 1) == mx.arange(VOCAB)
    facts = [draws.ids.shape, draws.ids.dtype, hits.any(axis=0)]
    if draws.confidence is not None:
        facts += [draws.confidence.shape, (hits * draws.confidence.reshape(-1, 1)).max(axis=0)]
    return hits.sum(axis=0), facts
