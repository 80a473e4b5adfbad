"""Drafts on every architecture of mlx-lm."""

import math

import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_commit.decoding import Sampling, Stopping, decode_tokens
from mlx_commit.integrations.caches.limits import draft_limit, rereads
from mlx_commit.integrations.causal import CachedModel
from tests.integrations import architectures
from tests.integrations.caches.rollbacks import Counted, Rows, scripted_drafter, text

NO_DRAFTS = {"phi3small"}
# mlx-lm's own batches raise on the first two, and give the others logits that vary with padding.
BATCH_LIMITS = {"gemma2": 0, "gpt_bigcode": 0, "afm7": 0, "minimax_m3_vl": 8}
GATED_DELTA = """bailing_moe_v3 kimi_k3 kimi_linear olmo_hybrid qwen3_5 qwen3_5_moe qwen3_next"""
PROMPT = text(6)


@pytest.mark.parametrize("name", sorted(set(architectures.NAMES) - NO_DRAFTS))
def test_drafts_change_nothing_alone_or_in_a_batch(name):
    model = Counted(architectures.build(name))
    cache = make_prompt_cache(model)
    assert draft_limit(model, cache) == math.inf
    if name in GATED_DELTA.split():
        assert not rereads(model, cache)
    for sampling in (Sampling(), Sampling(1.0, seed=1)):
        check_decoding(model, sampling)
    if all(hasattr(layer, "merge") for layer in cache):
        check_batch(model, name)


def check_decoding(model, sampling):
    def decode(drafter=None):
        cached, stopping = CachedModel(model), Stopping(9, max_repeats=None)
        model.widths.clear()
        return decode_tokens(cached, PROMPT, stopping, sampling=sampling, drafter=drafter).finish()

    plain = decode().result
    # The window fills in the first draft, which is partly right. The next is wrong, the last right.
    drafted = decode(scripted_drafter(PROMPT + plain.token_ids, [2, 0, 4])).result
    assert drafted.token_ids == plain.token_ids
    assert drafted.logprobs == pytest.approx(plain.logprobs, abs=2e-4)
    assert [step.length for step in drafted.steps] == [3, 1, 5]
    again = rereads(model, make_prompt_cache(model))
    assert model.widths == [len(PROMPT) - 1, *([5, 3, 5, 1, 5] if again else [5, 5, 5])]


def check_batch(model, name):
    # A pass of plamo3's own sees one token more than its window holds, unless it is one token wide.
    rows = Rows(model, [6, 3], 15, stepwise=name == "plamo3")
    assert draft_limit(model, rows.cache) == BATCH_LIMITS.get(name, math.inf)
    if name in BATCH_LIMITS:
        return
    model.widths.clear()
    rows.guess([5], [4, 1])
    rows.step()
    rows.guess([4], [0, 4])
    rows.guess([2], [2, 2])
    assert model.widths == ([5, 1, 3, 1, 4, 2] if rereads(model, rows.cache) else [5, 1, 4, 2])
