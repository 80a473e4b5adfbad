"""The passes that reduce filters to marks on tokens and one cutoff per position."""

import math

import mlx.core as mx

from ..settings import MARKS_PER_WORD, REPEATED, SUPPRESSED, Scoring
from .masks import all_of
from .scores import mark_units, total, weigh

_SIGN = 1 << 31


def mark_tokens(settings: Scoring, recent_ids: mx.array, suppress_ids: mx.array) -> mx.array:
    words = -(-settings.vocab // MARKS_PER_WORD)
    spare = words * MARKS_PER_WORD  # where ids outside the vocabulary land

    def marked(ids: mx.array, mark: int) -> mx.array:
        ids = mx.stop_gradient(ids).astype(mx.int64)
        ids = mx.where(all_of(ids >= 0, ids < settings.vocab), ids, spare)
        blank = mx.zeros((len(ids), spare + 1), mx.uint32)
        return mx.put_along_axis(blank, ids, mx.array(mark, mx.uint32), axis=1)[:, :spare]

    marks = marked(recent_ids, REPEATED) + marked(suppress_ids[None], SUPPRESSED)
    return (marks.reshape(len(marks), words, MARKS_PER_WORD) * mark_units()).sum(axis=2)


def _float_at(rank: mx.array) -> mx.array:
    """The float32 that stands at ``rank`` when all bit patterns are in numerical order."""
    sign = mx.array(_SIGN, mx.uint32)
    return mx.where(rank >= sign, rank - sign, mx.array(2**32 - 1, mx.uint32) - rank).view(
        mx.float32
    )


def _highest_reaching(logits: mx.array, measure: mx.array, target: mx.array | int) -> mx.array:
    """The highest logit at or above which ``measure`` adds up to ``target``, found bit by bit."""
    rank = mx.zeros((len(logits), 1), mx.uint32)
    # An array and not 32 constants, each of which mx.compile would build new kernels for.
    for bit in mx.array([1 << place for place in reversed(range(32))], mx.uint32):
        trial = rank + bit
        reached = total(mx.where(logits >= _float_at(trial), measure, 0)) >= target
        rank = mx.where(reached, trial, rank)
    return mx.where(rank > 0, _float_at(rank), -math.inf)


def min_p_cutoff(settings: Scoring, peak: mx.array, temperature: mx.array) -> mx.array:
    """The logit whose probability is ``min_p`` times that of ``peak``."""
    if settings.min_p == 1:
        return peak
    drop = temperature * math.log(settings.min_p)
    if not settings.softcap:
        return peak + drop
    level = mx.maximum(mx.tanh(peak / settings.softcap) + drop / settings.softcap, -1)
    return mx.minimum(settings.softcap * mx.arctanh(level), peak)


def find_cutoff(
    settings: Scoring, logits: mx.array, temperature: mx.array, marks: mx.array | None
) -> mx.array:
    if logits.size == 0:
        return mx.zeros(logits.shape[:-1])
    row = weigh(settings, mx.stop_gradient(logits), mx.stop_gradient(temperature), marks)
    cutoff = mx.full(row.peak.shape, -math.inf)
    if settings.top_k:
        cutoff = _highest_reaching(row.logits, mx.array(1), settings.top_k)
    if settings.top_p < 1:
        weights = mx.where(row.logits >= cutoff, row.weights, 0)
        nucleus = _highest_reaching(row.logits, weights, settings.top_p * total(weights))
        cutoff = mx.maximum(cutoff, nucleus)
    if settings.min_p:
        cutoff = mx.maximum(cutoff, min_p_cutoff(settings, row.peak, row.temperature))
    return mx.where(row.usable, mx.minimum(cutoff, row.peak), -math.inf).reshape(logits.shape[:-1])
