"""The log-probabilities of a few tokens."""

import math

import mlx.core as mx

from ...contract.schema import Operands, Results
from ...contract.settings import Scaling
from .by_row import Settings
from .scores import FAN_IN, Softmax, in_blocks
from .softmax import greedy_ids, sampled_ids


def top_tokens(given: Operands, settings: Settings) -> dict[str, mx.array]:
    row = Softmax(given, settings)
    return {name: row.by_position(x) for name, x in _leaders(row, settings.count).items()}


def _leaders(row: Softmax, count: int) -> dict[str, mx.array]:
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
    return {
        "ids": mx.where(usable, ids, 0),
        "logprobs": row.logprobs(logits),
        "leading_logits": mx.where(usable, logits, row.peak),
    }


def sample_tokens(given: Operands, settings: Settings) -> dict[str, mx.array]:
    row = Softmax(given, settings)
    return _reported(given, settings, row, sampled_ids(row, greedy_ids(row), given.keys))


def sample_tokens_with(given: Operands, settings: Settings, chosen: Results) -> dict[str, mx.array]:
    """The chosen tokens where they could have been drawn, and else the greedy ones."""
    row, ids = Softmax(given, settings), chosen.sampled_ids.reshape(-1, 1)
    draws = mx.logical_and(row.given_temperature > 0, mx.array(given.keys is not None))
    possible = mx.logical_and(draws, row.logprobs_of(ids) > -math.inf)
    return _reported(given, settings, row, mx.where(possible, ids, greedy_ids(row)))


def _reported(
    given: Operands, settings: Settings, drawn: Softmax, ids: mx.array
) -> dict[str, mx.array]:
    shown, usable = drawn, drawn.mass > 0
    if not settings.processed:
        shown = Softmax(type(given)(given.logits), Scaling(settings.vocab, 1, settings.softcap))
    best = _leaders(shown, settings.count)
    best["ids"] = mx.where(mx.logical_and(usable, shown.mass > 0), best["ids"], -1)
    best["logprobs"] = mx.where(usable, best["logprobs"], math.nan)
    return {
        "sampled_ids": mx.where(usable, ids, -1).reshape(drawn.shape),
        "sampled_logprobs": mx.where(usable, shown.logprobs_of(ids), math.nan).reshape(drawn.shape),
        **{name: drawn.by_position(x) for name, x in best.items()},
    }


def token_logprobs(given: Operands, settings: Settings) -> mx.array:
    row = Softmax(given, settings)
    return row.by_position(row.logprobs_of(given.token_ids))
