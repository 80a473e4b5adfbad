"""The same work in plain MLX, op by op, as a decoder would write it without this package.

It shares no code with the backends, so an answer that both give has been checked.
"""

import math
from collections import Counter
from collections.abc import Sequence

import mlx.core as mx

from mlx_commit import (
    COMMIT_REASON_FORCED_JUMP,
    COMMIT_REASON_NONE,
    COMMIT_REASON_NORMAL,
    COMMIT_REASON_TERMINAL,
    CommitDecision,
    CommitPolicy,
    CommitState,
    TokenStats,
)

# The failure-budget policy. Arrays are [batch, canvas] or [batch].


def confidence(probability: mx.array, entropy: mx.array, policy: CommitPolicy) -> mx.array:
    """Has no target confidence, which only adds a constant."""
    low, high = policy.eps, 1 - policy.eps
    hit = mx.clip(mx.nan_to_num(probability, nan=0.5), low, high)
    coin = -(hit * mx.log(hit) + (1 - hit) * mx.log1p(-hit))
    spread = mx.maximum(mx.maximum(mx.nan_to_num(entropy), 0) - coin, 0)
    if policy.top_k:
        spread = mx.minimum(spread, (1 - hit) * math.log(policy.top_k))
    if policy.min_p:
        rivals = mx.maximum((1 - hit) / mx.maximum(policy.min_p * hit, 1e-6), 1)
        spread = mx.minimum(spread, (1 - hit) * mx.log(rivals))
    odds = mx.log(hit) - mx.log1p(-hit) - policy.entropy_weight * spread
    return mx.clip(mx.power(mx.sigmoid(odds), policy.confidence_power), low, high)


def leading(flags: mx.array) -> mx.array:
    """The flags before the first false one."""
    return mx.cumprod(flags.astype(mx.int32), axis=1).astype(mx.bool_)


def before(lengths: mx.array, canvas: int) -> mx.array:
    return mx.arange(canvas)[None] < lengths[:, None]


def is_stop(ids: mx.array, stop_ids: Sequence[int]) -> mx.array:
    found = mx.equal(ids, stop_ids[0]) if stop_ids else mx.zeros(ids.shape, mx.bool_)
    for stop_id in stop_ids[1:]:
        found |= mx.equal(ids, stop_id)
    return found


def prefix_lengths(risk: mx.array, valid: mx.array, budget: float) -> mx.array:
    spent = mx.cumsum(mx.clip(risk, 0, 1) * valid, axis=1)
    return leading(leading(valid) & (spent < budget)).sum(axis=1)


def stop_lengths(ids: mx.array, lengths: mx.array, stop_ids: Sequence[int]) -> mx.array:
    canvas = ids.shape[1]
    ends = before(lengths, canvas) & is_stop(ids, stop_ids)
    end = mx.where(ends, mx.arange(canvas), canvas).min(axis=1)
    return mx.where(end < canvas, mx.minimum(end + 1, lengths), lengths)


def bounded_lengths(
    ids: mx.array,
    risk: mx.array,
    remaining: mx.array,
    valid: mx.array,
    budget: float,
    stop_ids: Sequence[int],
) -> mx.array:
    room = mx.maximum(remaining, 0)
    return stop_lengths(ids, mx.minimum(room, prefix_lengths(risk, valid, budget)), stop_ids)


def select(
    ids: tuple[mx.array, mx.array],
    risks: tuple[mx.array, mx.array],
    state: CommitState,
    limits: tuple[mx.array, mx.array, mx.array],
    policy: CommitPolicy,
) -> list[mx.array]:
    """`ids` and `risks` are the sampled, then the greedy. `limits` is remaining, active, valid."""
    remaining, active, valid = limits
    budgets = policy.failure_budget, policy.jump_failure_budget
    normal, reach = (
        bounded_lengths(tokens, risk, remaining, valid, budget, policy.stop_token_ids)
        for tokens, risk, budget in zip(ids, risks, budgets, strict=True)
    )

    earlier = prefix_lengths(state.failure_rate, valid, policy.failure_budget)
    horizon = mx.minimum(mx.maximum(normal, earlier) + 1, valid.sum(axis=1))
    watched = (before(horizon, valid.shape[1]) & valid & active[:, None]).astype(mx.float32)
    fall = ((state.failure_rate - risks[0]) * watched).sum(axis=1)
    improves = fall / mx.maximum(watched.sum(axis=1), 1)

    idle = mx.equal(normal, 0) & active
    ponder, stagnation = (mx.where(normal > 0, 0, steps + idle) for steps in state[1:])
    stuck = (stagnation >= policy.stagnation_threshold) & (improves <= policy.min_progress)
    if policy.max_ponder_steps:
        stuck |= ponder >= policy.max_ponder_steps
    jumps = idle & stuck

    lengths = mx.where(active, mx.where(jumps, reach, normal), 0)
    tokens = mx.where(jumps[:, None], ids[1], ids[0])
    counters = [mx.where(lengths > 0, 0, steps) for steps in (ponder, stagnation)]
    return [normal, lengths, tokens, jumps & (lengths > 0), *counters]


def reasons(lengths: mx.array, jumps: mx.array, ids: mx.array, stop_ids: Sequence[int]) -> mx.array:
    stops = (before(lengths, ids.shape[1]) & is_stop(ids, stop_ids)).any(axis=1)
    reason = mx.where(jumps, COMMIT_REASON_FORCED_JUMP, COMMIT_REASON_NORMAL)
    reason = mx.where(stops, COMMIT_REASON_TERMINAL, reason)
    return mx.where(lengths > 0, reason, COMMIT_REASON_NONE)


def step(
    stats: TokenStats,
    state: CommitState,
    limits: tuple[mx.array, mx.array, mx.array],
    policy: CommitPolicy,
) -> CommitDecision:
    """The decision of `commit_step`. It does less than that op, which also shifts the state."""
    risks = (
        1 - confidence(stats.sampled_confidence, stats.entropy, policy),
        1 - confidence(stats.greedy_confidence, stats.entropy, policy),
    )
    decision = select((stats.sampled_ids, stats.greedy_ids), risks, state, limits, policy)
    _, lengths, tokens, jumps, _, _ = decision
    return CommitDecision._make([*decision, reasons(lengths, jumps, tokens, policy.stop_token_ids)])


# Statistics of logits, [..., vocab].


def scores(
    logits: mx.array,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    allowed: mx.array | None = None,
    suppress_ids: Sequence[int] = (),
    logit_bias: dict[int, float] | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float = 0,
    frequency_penalty: float = 0,
    recent_ids: Sequence[int] = (),
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> mx.array:
    """What the softmax is taken of, in float32."""
    x = logits.astype(mx.float32)
    if softcap:
        x = mx.tanh(x / softcap) * softcap
    if allowed is not None:
        bits = allowed[..., None] >> mx.arange(32, dtype=allowed.dtype) & 1
        x = mx.where(mx.flatten(bits, -2), x, -math.inf)
    if logit_bias:
        x = x.at[..., mx.array(list(logit_bias))].add(mx.array(list(logit_bias.values())))
    if repetition_penalty:
        recent = mx.array(list(recent_ids))
        seen = x[..., recent]
        x[..., recent] = mx.where(seen > 0, seen / repetition_penalty, seen * repetition_penalty)
    if presence_penalty or frequency_penalty:
        counts = Counter(recent_ids)
        deductions = [presence_penalty + count * frequency_penalty for count in counts.values()]
        x = x.at[..., mx.array(list(counts))].subtract(mx.array(deductions))
    if suppress_ids:
        x[..., mx.array(list(suppress_ids))] = -math.inf
    if temperature not in (0, 1):
        x = x / temperature
    if top_k:
        x = _at_least(x, mx.topk(x, top_k, axis=-1).min(axis=-1, keepdims=True))
    if top_p:
        rising = mx.sort(x, axis=-1)
        needed = mx.cumsum(mx.softmax(rising, axis=-1), axis=-1) > 1 - top_p
        x = _at_least(x, mx.where(needed, rising, math.inf).min(axis=-1, keepdims=True))
    if min_p:
        x = _at_least(x, x.max(axis=-1, keepdims=True) + math.log(min_p))
    return x


def _at_least(x: mx.array, cutoff: mx.array) -> mx.array:
    return mx.where(x >= cutoff, x, -math.inf)


def token_stats(x: mx.array, key: mx.array | None) -> TokenStats:
    """Of the scores `x`. Without a key, the sample is the greedy token."""
    log_normalizer = mx.logsumexp(x, axis=-1, keepdims=True)
    log_p = x - log_normalizer
    p = mx.exp(log_p)
    greedy = mx.argmax(x, axis=-1)
    sampled = greedy if key is None else mx.random.categorical(x, key=key)
    return TokenStats(
        sampled.astype(mx.int32),
        mx.take_along_axis(p, sampled[..., None], axis=-1)[..., 0],
        greedy.astype(mx.int32),
        mx.take_along_axis(p, greedy[..., None], axis=-1)[..., 0],
        -mx.where(p > 0, p * log_p, 0).sum(axis=-1),
        log_normalizer[..., 0],
    )


def top_two_margin(x: mx.array) -> mx.array:
    best_two = mx.topk(mx.softmax(x, axis=-1), 2, axis=-1)
    return mx.abs(best_two[..., 0] - best_two[..., 1])


def top_tokens(x: mx.array, n: int) -> tuple[mx.array, mx.array]:
    logprobs = x - mx.logsumexp(x, axis=-1, keepdims=True)
    ids = mx.argpartition(-logprobs, n - 1, axis=-1)[..., :n]
    best = mx.take_along_axis(logprobs, ids, axis=-1)
    order = mx.argsort(-best, axis=-1)
    return mx.take_along_axis(best, order, axis=-1), mx.take_along_axis(ids, order, axis=-1)


def token_logprobs(x: mx.array, ids: mx.array) -> mx.array:
    return mx.take_along_axis(x, ids[..., None], axis=-1)[..., 0] - mx.logsumexp(x, axis=-1)


# Acceptance rules. Arrays are [batch, canvas].


def entropy_bound(entropy: mx.array, candidates: mx.array, bound: float) -> mx.array:
    """For entropies without NaN."""
    order = mx.argsort(mx.where(candidates, entropy, math.inf), axis=1)
    ranked = mx.take_along_axis(entropy, order, axis=1)
    passes = mx.cumsum(ranked, axis=1, inclusive=False) <= bound
    passes |= mx.equal(mx.arange(entropy.shape[1]), 0)
    return mx.put_along_axis(mx.zeros_like(candidates), order, passes, axis=1) & candidates
