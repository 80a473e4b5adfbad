"""The failure-budget policy, one row and one position at a time.

Risk alone is summed in float32, because the contract fixes that rounding.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import entr, expit, logit

NONE, NORMAL, FORCED_JUMP, TERMINAL = range(4)


def confidence(
    p,
    entropy,
    *,
    eps=1e-6,
    entropy_weight=1.0,
    confidence_power=2.0,
    top_k=None,
    min_p=None,
    target_confidence=None,
    failure_budget=0.2,
):
    limits = float(np.float32(eps)), float(np.float32(1 - eps))
    p = np.clip(np.nan_to_num(np.asarray(p, np.float64), nan=0.5), *limits)
    excess = np.maximum(np.nan_to_num(np.asarray(entropy, np.float64)) - entr(p) - entr(1 - p), 0)
    if top_k:
        excess = np.minimum(excess, (1 - p) * np.log(top_k))
    if min_p:
        rivals = np.maximum((1 - p) / np.maximum(min_p * p, 1e-6), 1)
        excess = np.minimum(excess, (1 - p) * np.log(rivals))
    odds = logit(p) - entropy_weight * excess
    if target_confidence is not None and 0 < target_confidence < 1:
        risk = max(min(0.85 * failure_budget, 1 - target_confidence), 1e-4)
        odds += max(logit(1 - risk) - logit(target_confidence), 0)
    return np.clip(expit(odds) ** confidence_power, *limits)


def prefix_length(rates, budget, valid):
    risk, budget = np.float32(0), np.float32(budget)
    for position, rate in enumerate(np.clip(rates, 0, 1).astype(np.float32)):
        risk += rate
        if not (valid[position] and risk < budget):
            return position
    return len(rates)


def stop_length(tokens, length, stop_ids, positions=None):
    positions = range(len(tokens)) if positions is None else positions
    ends = [
        int(position) + 1
        for token, position in zip(tokens.tolist(), positions, strict=True)
        if token in stop_ids and position < len(tokens)
    ]
    return min([int(length), *ends])


def bounded_length(tokens, rates, budget, valid, remaining, stop_ids, positions=None):
    length = min(prefix_length(rates, budget, valid), max(int(remaining), 0))
    return stop_length(tokens, length, stop_ids, positions)


def reason(length, jumped, tokens, stop_ids):
    if length <= 0:
        return NONE
    if set(tokens[:length].tolist()) & set(stop_ids):
        return TERMINAL
    return FORCED_JUMP if jumped else NORMAL


class Canvas(NamedTuple):
    """The arrays of one selection: of a single row, or of a batch."""

    sampled_token_ids: np.ndarray
    normal_failure_rate: np.ndarray
    previous_failure_rate: np.ndarray
    greedy_token_ids: np.ndarray
    jump_failure_rate: np.ndarray
    ponder_steps: np.ndarray
    stagnation_steps: np.ndarray
    active_rows: np.ndarray
    remaining_lengths: np.ndarray
    valid_mask: np.ndarray

    def rows(self):
        return [Canvas(*row) for row in zip(*self, strict=True)]


def select(canvas, **settings):
    """The fields of the decision and its ``reasons``, by name."""
    rows = [_select_row(row, **settings) for row in canvas.rows()]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def _select_row(
    row,
    *,
    failure_budget,
    stop_token_id,
    stagnation_threshold,
    min_progress,
    max_ponder_steps=None,
    jump_failure_budget=2.0,
    mk1=False,
):
    limits = row.valid_mask, row.remaining_lengths, stop_token_id
    tokens = row.sampled_token_ids
    normal = bounded_length(tokens, row.normal_failure_rate, failure_budget, *limits)
    length = normal if row.active_rows else 0
    ponder, stagnation = (0, 0) if normal else (int(row.ponder_steps), int(row.stagnation_steps))

    if row.active_rows and not normal:
        progress = _progress(row, failure_budget)
        ponder += 1
        stagnation = 0 if mk1 and progress >= min_progress else stagnation + 1
        stuck = stagnation >= stagnation_threshold and (mk1 or progress <= min_progress)
        if stuck or 0 < (max_ponder_steps or 0) <= ponder:
            tokens = row.greedy_token_ids
            length = bounded_length(tokens, row.jump_failure_rate, jump_failure_budget, *limits)

    jumped = length > 0 and not normal
    return {
        "normal_lengths": normal,
        "commit_lengths": length,
        "commit_token_ids": tokens,
        "jump_rows": jumped,
        "ponder_steps": 0 if jumped else ponder,
        "stagnation_steps": 0 if jumped else stagnation,
        "reasons": reason(length, jumped, tokens, stop_token_id),
    }


def _progress(row, budget):
    """The mean fall in failure rate of a waiting row, up to its frontier."""
    reach = prefix_length(row.previous_failure_rate, budget, row.valid_mask) + 1
    counted = row.valid_mask & (np.arange(len(row.valid_mask)) < min(reach, row.valid_mask.sum()))
    with np.errstate(invalid="ignore"):
        fall = row.previous_failure_rate.astype(np.float64) - row.normal_failure_rate
        return (fall * counted).sum() / max(counted.sum(), 1)


def shifted(rates, lengths):
    return np.array([[*row[n:], *[1.0] * n] for row, n in zip(rates, lengths, strict=True)])
