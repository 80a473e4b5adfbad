"""The distribution that logits and sampling options describe, found by sorting."""

from typing import NamedTuple

import numpy as np


class Distribution(NamedTuple):
    logits: np.ndarray  # after suppression and the penalty
    probabilities: np.ndarray
    greedy_ids: np.ndarray
    entropy: np.ndarray
    log_normalizer: np.ndarray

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
    top_k=None,
    top_p=None,
    min_p=None,
    score_temperature=None,
    cutoff=-np.inf,
):
    """``logits`` are ``[batch, ..., vocab]``. ``cutoff`` also drops the edited logits below it."""
    x = _edited(logits, suppress_ids, repetition_penalty, recent_ids)
    with np.errstate(all="ignore"):
        scores = _scores(x, softcap, temperature)
        kept = ~(x < np.asarray(cutoff)[..., None])
        if top_k or top_p or min_p:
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
        return Distribution(x, p, x.argmax(axis=-1), entropy, (best + np.log(mass))[..., 0])


def _edited(logits, suppress_ids, penalty, recent_ids):
    x = np.array(logits, np.float64)
    x[..., list(suppress_ids)] = -np.inf
    recent_ids = np.atleast_2d(np.asarray(recent_ids, np.int64))
    for row, ids in zip(x, np.broadcast_to(recent_ids, (len(x), recent_ids.shape[1])), strict=True):
        ids = np.unique(ids[ids >= 0])
        row[..., ids] *= np.where(row[..., ids] < 0, penalty, 1 / penalty)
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
