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
    x = _edited(logits, allowed, suppress_ids, logit_bias or {}, recent_ids, *penalties)
    with np.errstate(all="ignore"):
        scores = _scores(x, softcap, temperature)
        kept = ~(x < np.asarray(cutoff)[..., None])
        if (top_k or top_p or min_p) and not score_unfiltered:
            for position in np.ndindex(x.shape[:-1]):
                if np.isfinite(scores[position].max()):
                    kept[position] &= _survivors(x[position], scores[position], top_k, top_p, min_p)
        if score_temperature is not None:
            scores = _scores(x, softcap, score_temperature)

        scores = np.where(kept, scores, -np.inf)
        best = scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores - best)
        mass = weights.sum(axis=-1, keepdims=True)
        p = weights / mass
        entropy = -np.where(p == 0, 0, p * np.log(p)).sum(axis=-1)
        log_normalizer, log_p = (best + np.log(mass))[..., 0], scores - best - np.log(mass)
        return Distribution(x, p, x.argmax(axis=-1), entropy, log_normalizer, log_p)


def _edited(logits, allowed, suppress_ids, logit_bias, recent_ids, repetition, presence, frequency):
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
    recent_ids = np.atleast_2d(np.asarray(recent_ids, np.int64))
    for row, ids in zip(x, np.broadcast_to(recent_ids, (len(x), recent_ids.shape[1])), strict=True):
        ids, counts = np.unique(ids[ids >= 0], return_counts=True)
        row[..., ids] *= np.where(row[..., ids] < 0, repetition, 1 / repetition)
        row[..., ids] -= presence + counts * frequency
    return x


def _scores(x, softcap, temperature):
    temperature = np.asarray(temperature, np.float64).reshape(-1, *[1] * (x.ndim - 1))
    temperature = np.select([temperature > 0, temperature == 0], [temperature, 1.0], np.nan)
    if softcap:
        x = np.where(x == -np.inf, x, softcap * np.tanh(x / softcap))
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
