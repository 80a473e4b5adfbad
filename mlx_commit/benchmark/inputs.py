"""Seeded inputs that look like a decoder's, already evaluated."""

from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlx_commit import CommitPolicy, CommitState, Proposal, TokenStats

POLICY = CommitPolicy(stop_token_ids=(106, 1))

_DISTINCT_ROWS = 8
_CONTENDERS = 16


def logits(rows: int, vocab: int, dtype: mx.Dtype = mx.bfloat16, flat: bool = False) -> mx.array:
    """`[1, rows, vocab]`. A few tokens of a row hold most of its mass, unless it is `flat`."""
    block = _logit_block(vocab, flat).astype(dtype)
    tiled = mx.tile(block, (-(-rows // _DISTINCT_ROWS), 1))
    result = mx.contiguous(tiled[None, :rows])
    mx.eval(result)
    return result


@lru_cache(maxsize=4)
def _logit_block(vocab: int, flat: bool) -> mx.array:
    """Few enough rows to draw quickly. Repeating them makes a large input no easier to read."""
    noise_key, id_key, lead_key = mx.random.split(mx.random.key(0), 3)
    noise = mx.random.normal((_DISTINCT_ROWS, vocab), key=noise_key)
    if flat:
        return noise
    shape = _DISTINCT_ROWS, _CONTENDERS
    stride = vocab // _CONTENDERS
    ids = mx.random.randint(0, stride, shape, key=id_key) + mx.arange(_CONTENDERS) * stride
    leads = 12 + 12 * mx.random.uniform(shape=shape, key=lead_key) ** 4
    return mx.put_along_axis(2 * noise, ids, leads, axis=1)


def bitmask(vocab: int, share: float) -> mx.array:
    """A grammar's mask that allows about this share of a vocabulary of whole words."""
    bits = mx.random.bernoulli(share, (1, vocab // 32, 32), key=mx.random.key(1))
    words = (bits.astype(mx.uint32) << mx.arange(32, dtype=mx.uint32)).sum(axis=-1)
    mx.eval(words)
    return words


def repeated(block: mx.array, rows: int) -> mx.array:
    """Drawing a whole table takes minutes on a CPU, and its values do not change the time."""
    result = mx.contiguous(mx.tile(block, (-(-rows // len(block)), 1))[:rows])
    mx.eval(result)
    return result


class StepInputs(NamedTuple):
    """The inputs of one step. Arrays are `[batch, canvas]` or `[batch]`."""

    stats: TokenStats
    state: CommitState
    remaining: mx.array
    active: mx.array
    valid: mx.array
    sampled_risk: mx.array
    greedy_risk: mx.array
    lengths: mx.array
    jumps: mx.array
    proposal: Proposal

    @property
    def limits(self) -> tuple[mx.array, mx.array, mx.array]:
        return self.remaining, self.active, self.valid


def canvas(batch: int, width: int) -> StepInputs:
    """Doubt grows along each row. Most rows commit a prefix, and others stop, wait or jump."""
    keys = iter(mx.random.split(mx.random.key(0), 5))
    shape = batch, width
    row, column = mx.arange(batch), mx.arange(width)
    unsure = mx.equal(row % 4, 3)

    growth = (column / width) ** 2 + 0.002 + 0.3 * unsure[:, None]
    doubt = mx.minimum(growth * mx.random.uniform(0.5, 1, shape, key=next(keys)), 0.95)
    entropy = doubt * (2 - mx.log(doubt))
    greedy_ids = mx.random.randint(200, 2**18, shape, key=next(keys))
    stops = mx.equal(row % 4, 1)[:, None] & mx.equal(column, 3)
    greedy_ids = mx.where(stops, POLICY.stop_token_ids[0], greedy_ids)
    strays = mx.random.uniform(shape=shape, key=next(keys)) < doubt / 2
    sampled_ids = greedy_ids + strays
    sampled_confidence = mx.where(strays, doubt / 2, 1 - doubt)
    stats = TokenStats(
        sampled_ids, sampled_confidence, greedy_ids, 1 - doubt, entropy, mx.zeros(shape)
    )

    waited = mx.where(mx.equal(row % 8, 7), 64, row % 5)
    earlier_risk = mx.minimum(doubt * mx.random.uniform(2, 4, shape, key=next(keys)), 1)
    remaining = width - row * 7 % (width // 2 + 1)
    result = StepInputs(
        stats,
        CommitState(earlier_risk, waited, waited // 2),
        remaining,
        active=row % 16 < 15,
        valid=column < remaining[:, None],
        sampled_risk=1 - sampled_confidence,
        greedy_risk=doubt,
        lengths=mx.random.randint(0, width, (batch,), key=next(keys)),
        jumps=unsure,
        proposal=Proposal.from_stats(stats, margin=1 - 1.5 * doubt, draft_ids=greedy_ids),
    )
    mx.eval(result)
    return result
