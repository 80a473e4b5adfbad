"""Whether two samplers draw alike."""

import numpy as np
from scipy.stats import chi2_contingency

DRAWS = 4000


def assert_same_distribution(expected_ids, actual_ids):
    """Both drew the same set of tokens, in proportions that a chi-square test cannot tell apart."""
    assert (actual_ids.dtype, actual_ids.shape) == (expected_ids.dtype, expected_ids.shape)
    expected_tokens, expected_counts = np.unique(np.array(expected_ids), return_counts=True)
    actual_tokens, actual_counts = np.unique(np.array(actual_ids), return_counts=True)
    assert actual_tokens.tolist() == expected_tokens.tolist()
    assert chi2_contingency([expected_counts, actual_counts]).pvalue > 1e-4
