"""Chi-square tests. Draws are seeded, so a backend that passes once passes always."""

import numpy as np
from scipy import stats

SIGNIFICANCE = 1e-5


def assert_frequencies(draws, probabilities):
    """Outcomes that are expected fewer than five times are pooled."""
    counts = np.bincount(np.ravel(draws), minlength=len(probabilities))
    expected = np.asarray(probabilities) * counts.sum()
    assert not counts[expected == 0].any(), "drew an outcome of probability 0"
    rare = expected < 5
    if expected[rare].any():
        counts, expected = (np.append(x[~rare], x[rare].sum()) for x in (counts, expected))
    else:
        counts, expected = counts[~rare], expected[~rare]
    assert stats.chisquare(counts, expected).pvalue > SIGNIFICANCE, (counts, expected.round())


def assert_independent(first, second, probabilities):
    pairs = np.ravel(first) * len(probabilities) + np.ravel(second)
    assert_frequencies(pairs, np.outer(probabilities, probabilities).ravel())
