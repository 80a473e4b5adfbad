"""The ops of a serving step: sampling with alternatives, and block verification."""

from functools import partial

import mlx.core as mx
import pytest

from mlx_commit import sample_tokens, token_stats, top_tokens, verify_drafts
from mlx_commit.benchmark import inputs

KEY = mx.random.key(0)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8}, {"top_p": 0.9}], ids=str)
def test_sample_tokens(run, options):
    logits = inputs.logits(*run.shape(32, 262144))[0]
    stats = partial(token_stats, logits, key=KEY, **options)
    sample = partial(sample_tokens, logits, top=20, key=KEY, **options)
    assert mx.array_equal(sample().ids, stats().sampled_ids)
    assert mx.array_equal(sample().top_ids, top_tokens(logits, 20).ids)
    work = "sample_tokens with top=20: time over token_stats"
    run.judge(work, run.ratio(sample, stats), ", ".join(options))


@pytest.mark.parametrize("batch", [1, 8])
def test_block_verification(run, batch):
    _, vocab = run.shape(batch, 151936)
    logits = inputs.logits(batch * 7, vocab).reshape(batch, 7, -1)
    noise = mx.random.normal((batch, 6, vocab), key=KEY) / 2
    drafter = (logits[:, :6] + noise).astype(logits.dtype)
    drafts = token_stats(drafter, key=KEY).sampled_ids
    mx.eval(logits, drafter, drafts)
    token = partial(verify_drafts, logits, drafts, drafter, key=KEY)
    block = partial(token, method="block")
    assert mx.array_equal(*(x(temperature=0).token_ids for x in (token, block)))
    run.judge(
        "block verification: time over the token method", run.ratio(block, token), f"{batch} rows"
    )
