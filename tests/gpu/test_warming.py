"""What `warm_up` leaves to compile. `test_launches.py` checks it against the generated sources."""

import mlx.core as mx
import pytest

import mlx_commit
from mlx_commit.decoding import BatchSampler, Sampling
from tests.gpu.stand_in import stand_in_gpu


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_a_sampler_with_drafts_finds_every_kernel_ready(dtype):
    logits, sampler = mx.zeros((2, 3, 40000), dtype), BatchSampler()
    drawn = mx.argmax(logits, axis=-1)  # uint32
    sampler.add(Sampling(0.8, top_p=0.9, presence_penalty=1, logit_bias={1: 2.0}, seed=0), [4])
    sampler.add(Sampling(1.0, top_k=5, top_logprobs=3, seed=1))
    with stand_in_gpu() as gpu:
        mlx_commit.warm_up(dtype=dtype)
        gpu.first_uses.clear()
        sampler(logits[:, 0])
        sampler.verify(logits, drawn[:, :2], stop_token_ids=[3], max_length=2)
        mlx_commit.token_logprobs(logits, drawn)
        mlx_commit.token_stats(logits, token_ids=drawn)
        assert gpu.first_uses == []

        mlx_commit.warm_up("verify_drafts", dtype=dtype)
        assert "the check of settle_blocks" in gpu.first_uses
        gpu.first_uses.clear()
        drafts = sampler.draft(logits[:, 0])[:, None]
        sampler.verify(logits[:, :2], drafts, logits[:, :1], stop_token_ids=mx.array([[3], [4]]))
        mlx_commit.verify_drafts(logits, drawn[:, :2])
        mlx_commit.verify_drafts(logits, drawn[:, :2], logits[:, :2], method="block")
        assert gpu.first_uses == []
