"""The log-probabilities of a few tokens."""

import math

import mlx.core as mx

from ...contract.schema import Operands
from .by_row import Settings
from .scores import FAN_IN, Softmax, in_blocks


def top_tokens(given: Operands, settings: Settings) -> dict[str, mx.array]:
    row, count = Softmax(given, settings), settings.count
    # The n best tokens lie in the n blocks with the best peaks. Both sorts are stable.
    numbers = mx.sort(
        mx.argsort(-mx.stop_gradient(row.block_peaks), axis=1)[:, : max(count, 1)], axis=1
    )
    blocks = in_blocks(row.logits, -math.inf)[mx.arange(len(numbers))[:, None], numbers]
    candidates = mx.flatten(blocks, 1).astype(mx.float32)
    best = mx.argsort(-mx.stop_gradient(candidates), axis=1)[:, :count]
    logits = mx.take_along_axis(candidates, best, axis=1)
    ids = mx.take_along_axis(numbers, best // FAN_IN, axis=1) * FAN_IN + best % FAN_IN

    padding = [(0, 0), (0, count - best.shape[1])]
    logits = mx.pad(logits, padding, constant_values=-math.inf)
    ids = mx.where(logits > -math.inf, mx.pad(ids.astype(mx.int32), padding), -1)
    usable = row.mass > 0
    outputs = {
        "ids": mx.where(usable, ids, 0),
        "logprobs": row.logprobs(logits),
        "leading_logits": mx.where(usable, logits, row.peak),
    }
    return {name: row.by_position(x) for name, x in outputs.items()}


def token_logprobs(given: Operands, settings: Settings) -> mx.array:
    row = Softmax(given, settings)
    return row.by_position(row.logprobs_of(given.token_ids))
