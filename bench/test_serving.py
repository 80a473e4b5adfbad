"""The ops of a serving step: sampling with alternatives, long histories, and block verification."""

from functools import partial

import mlx.core as mx
import pytest

from mlx_commit import sample_tokens, token_stats, top_tokens, verify_drafts
from mlx_commit.benchmark import inputs
from mlx_commit.benchmark.timing import median_seconds

pytestmark = [pytest.mark.target, pytest.mark.usefixtures("native")]

KEY = mx.random.key(0)


def ratio(ours, other):
    seconds = median_seconds({"ours": ours, "other": other})
    return seconds["ours"] / seconds["other"]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8}, {"top_p": 0.9}], ids=str)
def test_sample_tokens(target, options):
    logits = inputs.logits(32, 262144)[0]
    stats = partial(token_stats, logits, key=KEY, **options)
    sample = partial(sample_tokens, logits, top=20, key=KEY, **options)
    assert mx.array_equal(sample().ids, stats().sampled_ids)
    assert mx.array_equal(sample().top_ids, top_tokens(logits, 20).ids)
    work = f"sample_tokens, top=20, 32 x 262144, {options or 'no options'}: over token_stats"
    target(work, ratio(sample, stats), at_most=1.3)


@pytest.mark.parametrize("text", [True, False], ids=["text", "distinct"])
def test_a_long_history(target, text):
    """Text repeats its words, by Zipf's law. At worst every id differs."""
    vocab = 151936
    logits, fractions = inputs.logits(8, vocab)[0], mx.random.uniform(shape=(8, 8000), key=KEY)
    ids = (vocab**fractions if text else vocab * fractions).astype(mx.int32)

    def step(length, width):
        history = mx.pad(ids[:, :length], [(0, 0), (0, width - length)], constant_values=-1)
        mx.eval(history)
        options = {"presence_penalty": 0.5, "frequency_penalty": 0.1, "top_p": 0.9, "key": KEY}
        call = partial(sample_tokens, logits, generated_ids=history, **options)
        assert mx.array_equal(call().ids, sample_tokens(logits, recent_ids=history, **options).ids)
        return call

    kind = "of text" if text else "at random"
    work = f"sample_tokens with penalties and top_p, 8,000 ids {kind}: over 100"
    target(work, ratio(step(8000, 8192), step(100, 128)), at_most=1.3)


@pytest.mark.parametrize("batch", [1, 8])
def test_block_verification(target, batch):
    logits = inputs.logits(batch * 7, 151936).reshape(batch, 7, -1)
    noise = mx.random.normal((batch, 6, 151936), key=KEY) / 2
    drafter = (logits[:, :6] + noise).astype(logits.dtype)
    drafts = token_stats(drafter, key=KEY).sampled_ids
    mx.eval(logits, drafter, drafts)
    token = partial(verify_drafts, logits, drafts, drafter, key=KEY)
    block = partial(token, method="block")
    assert mx.array_equal(*(x(temperature=0).token_ids for x in (token, block)))
    work = f"verify_drafts by blocks, {batch} x 7 x 151936: over the token method"
    target(work, ratio(block, token), at_most=1.2)
