"""Taking tokens back, on every architecture of mlx-lm."""

import math

import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_commit.integrations.caches import draft_limit, rereads
from tests.integrations import architectures
from tests.integrations.caches.rollbacks import Counted, Rows

NO_DRAFTS = {"phi3small"}
# mlx-lm's own batches raise on the first two, and give the others logits that vary with padding.
BATCH_LIMITS = {"gemma2": 0, "gpt_bigcode": 0, "afm7": 0, "minimax_m3_vl": 8}
DRAFTED = [name for name in architectures.NAMES if name not in NO_DRAFTS]


@pytest.fixture(scope="module", params=DRAFTED)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    return Counted(architectures.build(name))


def test_one_row(model):
    rows = Rows(model, [3], 26, batched=False)
    assert draft_limit(model, rows.cache) == math.inf
    for widths, count in [([3], 1), ([7], 5), ([4], 0), ([1, 1, 1], 1), ([2, 3], 3), ([6], 5)]:
        model.widths.clear()
        rows.guess(widths, [count])
        if not rereads(model, rows.cache):
            assert model.widths == widths
        rows.step()


def test_a_batch_with_uneven_counts_equals_each_row_alone(name, model):
    if not all(hasattr(layer, "merge") for layer in make_prompt_cache(model)):
        return
    rows = Rows(model, [5, 3], 20)
    assert draft_limit(model, rows.cache) == BATCH_LIMITS.get(name, math.inf)
    if name in BATCH_LIMITS:
        return
    for widths, counts in [([5], [1, 4]), ([4], [4, 0]), ([1, 3], [1, 3]), ([3], [2, 2])]:
        model.widths.clear()
        rows.guess(widths, counts)
        if not rereads(model, rows.cache):
            assert model.widths == widths
        rows.step()
