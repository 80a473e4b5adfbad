"""The workloads that only these benchmarks time. `mlx-commit bench` has the others."""

import math
from dataclasses import replace
from functools import partial

import mlx.core as mx
from mlx.nn.layers.quantized import QuantizedEmbedding

import mlx_commit as mc
from mlx_commit import CumulativeProduct, DraftMatch, EntropyBound, Factor, Threshold, TopK
from mlx_commit.benchmark import baseline, inputs, workloads
from mlx_commit.benchmark.inputs import POLICY
from mlx_commit.benchmark.vocabulary import independent_logits, table
from mlx_commit.benchmark.workloads import Workload, reasons, select

_STOPS, _BUDGET = POLICY.stop_token_ids, POLICY.failure_budget
_CAPPED = replace(POLICY, top_k=40, min_p=0.05)
RULES = (
    mc.Threshold(),
    mc.EntropyBound(),
    mc.Factor(),
    mc.CumulativeProduct(),
    mc.TopK(8, by="margin"),
    mc.DraftMatch(_STOPS, max_length=64),
)


def accept(rule, proposal, candidates):
    """For scores without NaN, and for `DraftMatch`, candidates that form a prefix."""
    needed = [getattr(proposal, name) for name in rule.needs]
    score = needed[0]
    columns = mx.arange(candidates.shape[1])
    if isinstance(rule, DraftMatch):
        goes_on = baseline.leading(
            mx.equal(score, needed[1]) & ~baseline.is_stop(score, rule.stop_token_ids)
        )
        length = mx.minimum(goes_on.sum(axis=1) + 1, rule.max_length or len(columns))
        return baseline.before(length, len(columns)) & candidates

    cost = mx.where(candidates, score if rule.needs == ("entropy",) else -score, math.inf)
    if isinstance(rule, Threshold):
        passes = score > rule.threshold if rule.strict else score >= rule.threshold
        return (passes | mx.equal(columns, mx.argmin(cost, axis=1, keepdims=True))) & candidates

    order = mx.argsort(cost, axis=1)
    ranked = mx.take_along_axis(score, order, axis=1)
    match rule:
        case EntropyBound():
            passes = mx.cumsum(ranked, axis=1, inclusive=False) <= rule.bound
        case Factor():
            passes = ranked >= mx.maximum(1 - rule.factor / (columns + 2), rule.threshold)
        case CumulativeProduct():
            passes = mx.cumprod(ranked, axis=1) >= rule.threshold
        case TopK():
            passes = mx.broadcast_to(columns < rule.k, ranked.shape)
    passes |= mx.equal(columns, 0)
    return mx.put_along_axis(mx.zeros_like(candidates), order, passes, axis=1) & candidates


def _rule(rule):
    return lambda c: rule(c.proposal, c.valid), lambda c: accept(rule, c.proposal, c.valid)


# Ours, then the baseline's.
CANVAS_OPS = workloads.CANVAS_OPS | {
    "fused_commit_confidence": (
        lambda c: mc.fused_commit_confidence(
            c.stats.sampled_confidence, c.stats.entropy, top_k=_CAPPED.top_k, min_p=_CAPPED.min_p
        ),
        lambda c: baseline.confidence(c.stats.sampled_confidence, c.stats.entropy, _CAPPED),
    ),
    "fused_commit_failure_rate": (
        lambda c: mc.fused_commit_failure_rate(c.stats.sampled_confidence, c.stats.entropy),
        lambda c: 1 - baseline.confidence(c.stats.sampled_confidence, c.stats.entropy, POLICY),
    ),
    "prefix_failure_commit_lengths": (
        lambda c: mc.prefix_failure_commit_lengths(
            c.sampled_risk, failure_budget=_BUDGET, valid_mask=c.valid
        ),
        lambda c: baseline.prefix_lengths(c.sampled_risk, c.valid, _BUDGET),
    ),
    "first_committed_token_lengths": (
        lambda c: mc.first_committed_token_lengths(c.stats.sampled_ids, c.lengths, _STOPS),
        lambda c: baseline.stop_lengths(c.stats.sampled_ids, c.lengths, _STOPS),
    ),
    "bounded_prefix_failure_commit_lengths": (
        lambda c: mc.bounded_prefix_failure_commit_lengths(
            c.stats.sampled_ids,
            c.sampled_risk,
            failure_budget=_BUDGET,
            remaining_lengths=c.remaining,
            stop_token_id=_STOPS,
            valid_mask=c.valid,
        ),
        lambda c: baseline.bounded_lengths(
            c.stats.sampled_ids, c.sampled_risk, c.remaining, c.valid, _BUDGET, _STOPS
        ),
    ),
    "select_commit_lengths": (
        lambda c: select(c, c.sampled_risk, c.greedy_risk),
        lambda c: baseline.select(
            (c.stats.sampled_ids, c.stats.greedy_ids),
            (c.sampled_risk, c.greedy_risk),
            c.state,
            c.limits,
            POLICY,
        ),
    ),
    "infer_commit_reason": (
        lambda c: reasons(c.lengths, c.jumps, c.stats.sampled_ids),
        lambda c: baseline.reasons(c.lengths, c.jumps, c.stats.sampled_ids, _STOPS),
    ),
    **{type(rule).__name__: _rule(rule) for rule in RULES},
}


def on_canvas(op, batch, width):
    return Workload(op, (batch, width), partial(inputs.canvas, batch, width), *CANVAS_OPS[op])


def quantized_table(vocab, dim, bits):
    """`table`, as an MLX layer."""
    layer = QuantizedEmbedding(1, dim, bits=bits)
    parts = mx.quantize(table(1021, dim), bits=bits)
    layer.weight, layer.scales, layer.biases = (inputs.repeated(x, vocab) for x in parts)
    return layer


def drafts(batch, count, vocab, noise=0.5):
    """`verify_drafts` with a drafter that is the target plus noise, and `token_stats` beside it."""
    target = independent_logits(batch * (count + 1), vocab, False, mx.bfloat16)
    target = target.reshape(batch, count + 1, vocab)
    error = noise * mx.random.normal((vocab,), key=mx.random.key(5))
    drafter = (target[:, :-1] + error).astype(target.dtype)
    draft_key, key = mx.random.split(mx.random.key(6))
    ids = mc.token_stats(drafter, key=draft_key).sampled_ids
    mx.eval(target, drafter, ids, key)
    return {
        "verify_drafts": partial(mc.verify_drafts, target, ids, drafter, key=key),
        "token_stats": partial(mc.token_stats, target, key=key),
    }
