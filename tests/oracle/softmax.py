"""The distribution that logits and sampling options describe, found by sorting."""

from typing import NamedTuple

import numpy as np


class Distribution(NamedTuple):
    logits: np.ndarray  # after the edits
    probabilities: np.ndarray
    greedy_ids: np.ndarray
    entropy: np.ndarray
    log_normalizer: np.ndarray
    log_probabilities: np.ndarray

    @property
    def usable(self):
        return ~np.isnan(self.entropy)

    @property
    def margin(self):
        padded = np.concatenate([self.probabilities, 0 * self.probabilities[..., :1]], axis=-1)
        best = np.partition(padded, -2, axis=-1)
        return best[..., -1] - best[..., -2]

    def confidence(self, ids):
        return np.take_along_axis(self.probabilities, np.asarray(ids)[..., None], -1)[..., 0]


def distribution(
    logits,
    *,
    temperature=1.0,
    softcap=None,
    suppress_ids=(),
    repetition_penalty=1.0,
    recent_ids=(),
    generated_ids=None,
    presence_penalty=0.0,
    frequency_penalty=0.0,
    logit_bias=None,
    allowed=None,
    top_k=None,
    top_p=None,
    min_p=None,
    score_temperature=None,
    score_unfiltered=False,
    cutoff=-np.inf,
):
    """``logits`` are ``[batch, ..., vocab]``. ``cutoff`` also drops the edited logits below it."""
    penalties = repetition_penalty, presence_penalty, frequency_penalty
    histories = recent_ids, recent_ids if generated_ids is None else generated_ids
    raw = np.array(logits, np.float64)
    with np.errstate(all="ignore"):
        capped = np.where(raw == -np.inf, raw, softcap * np.tanh(raw / softcap)) if softcap else raw
        x = edited = _edited(
            capped, allowed, suppress_ids, logit_bias or {}, *histories, *penalties
        )
        scores = _scores(x, temperature)
        if softcap and not (logit_bias or np.size(histories[0]) or np.size(histories[1])):
            x = np.where(x > -np.inf, raw, x)  # which keeps apart what the cap rounds together
        greedy = x.argmax(axis=-1)
        if softcap:
            tied = np.where(x == x.max(axis=-1, keepdims=True), raw, -np.inf)
            greedy = tied.argmax(axis=-1)
        kept = ~(x < np.asarray(cutoff)[..., None])
        if (top_k or top_p or min_p) and not score_unfiltered:
            for position in np.ndindex(x.shape[:-1]):
                if np.isfinite(scores[position].max()):
                    kept[position] &= _survivors(x[position], scores[position], top_k, top_p, min_p)
        if score_temperature is not None:
            scores = _scores(edited, score_temperature)

        scores = np.where(kept, scores, -np.inf)
        best = scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores - best)
        mass = weights.sum(axis=-1, keepdims=True)
        p = weights / mass
        entropy = -np.where(p == 0, 0, p * np.log(p)).sum(axis=-1)
        log_normalizer, log_p = (best + np.log(mass))[..., 0], scores - best - np.log(mass)
        return Distribution(x, p, greedy, entropy, log_normalizer, log_p)


def _edited(
    logits,
    allowed,
    suppress_ids,
    logit_bias,
    recent_ids,
    generated_ids,
    repetition,
    presence,
    frequency,
):
    x = np.array(logits, np.float64)
    if allowed is not None:
        bits = np.unpackbits(
            np.ascontiguousarray(allowed).view(np.uint8), -1, x.shape[-1], "little"
        )
        if bits.ndim == 2:
            bits = bits.reshape(len(bits), *[1] * (x.ndim - 2), -1)
        x = np.where(bits, x, -np.inf)
    x[..., list(suppress_ids)] = -np.inf
    x[..., list(logit_bias)] += list(logit_bias.values())
    for row, ids, _ in _occurrences(x, recent_ids):
        row[..., ids] *= np.where(row[..., ids] < 0, repetition, 1 / repetition)
    for row, ids, counts in _occurrences(x, generated_ids):
        row[..., ids] -= presence + counts * frequency
    return x


def _occurrences(rows, lists):
    lists = np.atleast_2d(np.asarray(lists, np.int64))
    for row, ids in zip(rows, np.broadcast_to(lists, (len(rows), lists.shape[1])), strict=True):
        yield row, *np.unique(ids[ids >= 0], return_counts=True)


def _scores(x, temperature):
    temperature = np.asarray(temperature, np.float64).reshape(-1, *[1] * (x.ndim - 1))
    temperature = np.select([temperature > 0, temperature == 0], [temperature, 1.0], np.nan)
    return x / temperature


def _survivors(x, scores, top_k, top_p, min_p):
    order = np.argsort(-x)[: top_k or None]
    floor = x[order[-1]]
    weights = np.exp(scores - scores.max())
    if top_p and top_p < 1:
        mass = np.cumsum(weights[order])
        count = np.searchsorted(mass, top_p * weights[x >= floor].sum()) + 1
        floor = x[order[:count][-1]]
    return (x >= floor) & (weights >= (min_p or 0))
