"""``token_stats`` over a vocabulary that is sharded across the ranks of a group.

Each rank describes and samples its own shard. The ranks exchange seven numbers per position,
and each merges them in the same way, so all get the same result.
"""

import math
from dataclasses import replace

import mlx.core as mx

from ..backends.fallback.filters import min_p_cutoff
from ..backends.fallback.scores import capped, per_position, scoring_temperature
from ..backends.fallback.softmax import race_times
from ..backends.streams import on_stream
from .distribution import Distribution, Filtered


def check_filters(top_k: int | None, top_p: float | None) -> None:
    for name, is_on in (("top_k", top_k), ("top_p", top_p is not None and top_p < 1)):
        if is_on:
            raise ValueError(
                f"[token_stats] {name} ranks the whole vocabulary, so it cannot be used with "
                "group. Use min_p, or gather the logits first."
            )


def token_stats(
    shard: Distribution,
    keys: mx.array | None,
    token_ids: mx.array | None,
    score_temperature: mx.array | None,
    group: mx.distributed.Group,
) -> list[mx.array]:
    with on_stream(shard.stream):
        shape = shard.logits.shape[:-1]
        positions = math.prod(shape)
        sizes = mx.distributed.all_gather(mx.array([shard.settings.vocab]), group=group)
        first_id = sizes[: group.rank()].sum()

        def local(ids: mx.array | None) -> mx.array | None:
            return None if ids is None else ids.astype(mx.int32) - first_id

        shard = replace(
            shard, recent_ids=local(shard.recent_ids), suppress_ids=local(shard.suppress_ids)
        )
        draw_keys, race_keys = (None, None) if keys is None else _own_keys(keys, group)
        filtered = _filtered(shard, first_id, group)
        drawn, scored = shard.statistics(filtered, draw_keys, local(token_ids), score_temperature)

        # A shard's time in the race for the draw; _merge scales it from its peak to the global one.
        time = mx.ones(shape)
        if race_keys is not None:
            time = race_times(race_keys, positions, 1).reshape(shape) * drawn[3]
        sampled_ids, sampled_confidence, greedy_ids, greedy_confidence, entropy, _, peak = scored
        ids = [(x + first_id).view(mx.float32) for x in (sampled_ids, greedy_ids)]
        message = mx.stack([*ids, sampled_confidence, greedy_confidence, entropy, peak, time])
        messages = mx.distributed.all_gather(message.reshape(1, 7, positions), group=group)

        drawn_at = per_position(shard.temperature, positions)
        scored_at = drawn_at
        if score_temperature is not None:
            scored_at = per_position(score_temperature, positions)
        outputs = _merge(messages, drawn_at, scored_at, shard.settings.softcap, token_ids)
        return [x.reshape(shape) for x in outputs]


def _own_keys(keys: mx.array, group: mx.distributed.Group) -> tuple[mx.array, mx.array]:
    """Two keys per row that are independent of the other ranks', even from the same ``keys``."""
    split = mx.vmap(lambda key: mx.random.split(key, 2 * group.size()))(keys)
    return split[:, 2 * group.rank()], split[:, 2 * group.rank() + 1]


def _filtered(shard: Distribution, first_id: mx.array, group: mx.distributed.Group) -> Filtered:
    inputs = shard.logits, shard.temperature, shard.marks()
    if not shard.settings.min_p:
        return *inputs, None
    peak = shard.statistics((*inputs, None), None, None, None)[0][-1]
    # Exchanges must run in the same order on every rank, so each depends on the one before.
    peaks = mx.distributed.all_gather(mx.depends(peak, first_id).reshape(1, -1, 1), group=group)
    temperature = scoring_temperature(per_position(shard.temperature, peak.size))
    return *inputs, min_p_cutoff(shard.settings, peaks.max(axis=0), temperature).reshape(peak.shape)


def _merge(
    messages: mx.array,
    draw_temperature: mx.array,
    score_temperature: mx.array,
    softcap: float,
    token_ids: mx.array | None,
) -> list[mx.array]:
    fields = messages.transpose(1, 2, 0)  # each [positions, ranks]
    sampled_ids, greedy_ids, sampled_confidence, greedy_confidence, entropy, peak, time = fields
    is_empty = mx.equal(peak, -math.inf)
    best = capped(peak.max(axis=1, keepdims=True), softcap)

    def peak_weight(temperature: mx.array) -> mx.array:
        return mx.exp((capped(peak, softcap) - best) / scoring_temperature(temperature))

    def pick(values: mx.array, rank: mx.array) -> mx.array:
        return mx.take_along_axis(values, rank, axis=1)

    # A shard's greedy confidence is one over its mass, in units of its own peak's weight.
    mass = mx.where(is_empty, 0, peak_weight(score_temperature) / greedy_confidence)
    total = mass.sum(axis=1, keepdims=True)
    total = mx.where(total > 0, total, math.nan)
    share = mass / total
    entropy = mx.where(mx.equal(share, 0), 0, share * (entropy - mx.log(share)))
    # Formed so that a sampled greedy token gets exactly the greedy confidence.
    weight = peak_weight(score_temperature) * (sampled_confidence / greedy_confidence)
    confidence = mx.where(is_empty, 0, weight) / total

    greedy_rank = mx.argmax(peak, axis=1, keepdims=True)
    if token_ids is None:
        speed = mx.where(is_empty, 0, peak_weight(draw_temperature) / time)
        rank = mx.where(draw_temperature > 0, mx.argmax(speed, axis=1, keepdims=True), greedy_rank)
        sampled = pick(sampled_ids, rank).view(mx.int32), pick(confidence, rank)
    else:  # Only the shard that holds a token gives it any confidence.
        sampled = token_ids.astype(mx.int32), confidence.sum(axis=1)
    return [
        *sampled,
        pick(greedy_ids, greedy_rank).view(mx.int32),
        1 / total,
        entropy.sum(axis=1),
        best / scoring_temperature(score_temperature) + mx.log(total),
    ]
