"""The acceptance rules. Each takes and returns ``[batch, canvas]``."""

import numpy as np


def _ranked(scores, candidates, passes, sign=-1, at_least_one=True):
    """``passes`` maps a row's candidate scores, best first, to which of them meet the rule."""
    accepted = np.zeros(scores.shape, bool)
    for row, values in enumerate(np.where(np.isnan(scores), np.nan, scores).astype(np.float64)):
        order = np.flatnonzero(candidates[row])
        order = order[np.argsort(sign * values[order], kind="stable")]  # NumPy puts NaN last.
        with np.errstate(invalid="ignore"):
            accepted[row, order] = passes(values[order]) & ~np.isnan(values[order])
        accepted[row, order[:1]] |= at_least_one
    return accepted


def _while(passes):
    return np.logical_and.accumulate(passes)


def _ranks(ordered):
    return np.arange(1, len(ordered) + 1)


def threshold(confidence, candidates, threshold=0.9, strict=False, at_least_one=True):
    compare = np.greater if strict else np.greater_equal
    return _ranked(
        confidence, candidates, lambda p: compare(p, np.float32(threshold)), -1, at_least_one
    )


def entropy_bound(entropy, candidates, bound=0.1):
    def passes(h):
        return _while(np.cumsum(np.append(0, h))[:-1] <= bound)

    return _ranked(entropy, candidates, passes, sign=1)


def factor(confidence, candidates, factor=1.0, threshold=0.0):
    def passes(p):
        return (p >= 1 - factor / (_ranks(p) + 1)) & (p >= threshold)

    return _ranked(confidence, candidates, passes)


def cumulative_product(confidence, candidates, threshold=0.9):
    return _ranked(confidence, candidates, lambda p: _while(np.cumprod(p) >= threshold))


def top_k(scores, candidates, k, by="confidence"):
    return _ranked(
        scores, candidates, lambda x: _ranks(x) <= k, 1 if by == "entropy" else -1, k > 0
    )


def draft_match(token_ids, draft_ids, candidates, stop_token_ids=(), max_length=None):
    accepted = np.zeros(token_ids.shape, bool)
    for row, (tokens, drafts) in enumerate(
        zip(token_ids.tolist(), draft_ids.tolist(), strict=True)
    ):
        for position in np.flatnonzero(candidates[row])[:max_length]:
            accepted[row, position] = True
            if tokens[position] != drafts[position] or tokens[position] in stop_token_ids:
                break
    return accepted
