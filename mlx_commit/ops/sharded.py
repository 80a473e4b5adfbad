"""Ops over a vocabulary that is sharded across the ranks of a group.

Each rank describes its own shard. The ranks exchange a few numbers per position, and each merges
them in the same way, so all get the same result. Exchanges must run in the same order on every
rank, so each depends on the one before.
"""

import math
from typing import NamedTuple, Self

import mlx.core as mx

from ..backends.fallback.by_row import Setting, and_within, per_position
from ..backends.fallback.filters import min_p_cutoff
from ..backends.fallback.scores import capped, scoring_temperature
from ..backends.fallback.softmax import race_times
from ..backends.streams import on_stream
from ..contract.logits import TOKEN_STATS
from ..contract.schema import Results
from ..contract.settings import Size
from .distribution import Distribution
from .drawing import Draw


def check_filters(op: str, shard: Distribution) -> None:
    for name in ("top_k", "top_p"):
        if shard.is_on(name):
            raise ValueError(
                f"[{op}] {name} ranks the whole vocabulary, so it cannot be used with "
                "group. Use min_p, or gather the logits first."
            )


class Shard(NamedTuple):
    """This rank's part of a distribution, with local ids and with the whole one's cutoff."""

    source: Distribution
    first_id: mx.array
    group: mx.distributed.Group

    @classmethod
    def of(cls, source: Distribution, group: mx.distributed.Group) -> Self:
        vocab = source.logits.shape[-1]
        sizes = mx.distributed.all_gather(mx.array([vocab]), group=group)
        shard = cls(source, sizes[: group.rank()].sum(), group)
        lists = "suppress_ids", "recent_ids", "bias_ids"
        local = {name: shard.local(source[name]) for name in lists}
        if (allowed := source["allowed"]) is not None:
            local["allowed"] = _bits_from(allowed, shard.first_id, vocab)
        shard = shard._replace(source=source.changed(**local).edited())
        return shard._replace(source=shard._filtered())

    def local(self, ids: mx.array | None) -> mx.array | None:
        return None if ids is None else ids.astype(mx.int64) - self.first_id

    def exchange(self, **fields: mx.array) -> dict[str, mx.array]:
        """Every rank's 32-bit arrays of one shape, each with the ranks as a new last axis."""
        # As integers, since a GPU may flush a float whose bits are a small id to zero.
        words = mx.stack([mx.stop_gradient(x).view(mx.uint32) for x in fields.values()])
        message = mx.depends(words, self.first_id)
        assert isinstance(message, mx.array)
        gathered = mx.moveaxis(mx.distributed.all_gather(message[None], group=self.group), 0, -1)
        return {name: gathered[i].view(x.dtype) for i, (name, x) in enumerate(fields.items())}

    def setting(self, name: str) -> Setting:
        """A number, or ``[positions or 1, 1]``."""
        return per_position(self.source[name], math.prod(self.source.logits.shape[:-1]))

    def _filtered(self) -> Distribution:
        source = self.source
        if not source.is_on("min_p"):
            return source
        peak = source.launch(TOKEN_STATS).peak
        best = self.exchange(peak=peak.flatten())["peak"].max(axis=1, keepdims=True)
        temperature, min_p = scoring_temperature(self.setting("temperature")), self.setting("min_p")
        cutoff = min_p_cutoff(min_p, best, temperature, source["softcap"])
        unfiltered = mx.where(
            and_within(True, min_p, 0, 1), mx.full(best.shape, -math.inf), math.nan
        )
        return source.changed(
            cutoff=mx.maximum(cutoff, unfiltered).reshape(peak.shape),
            unfiltered=unfiltered.reshape(peak.shape),
        )


def _bits_from(mask: mx.array, first_id: mx.array, count: int) -> mx.array:
    """The words of a mask that begins at the token ``first_id``."""
    places = first_id // Size.MASK_WORD + mx.arange(-(-count // Size.MASK_WORD) + 1)
    words = mx.where(places < mask.shape[-1], mask[..., mx.minimum(places, mask.shape[-1] - 1)], 0)
    pairs = words[..., :-1].astype(mx.uint64) | words[..., 1:].astype(mx.uint64) << 32
    return (pairs >> (first_id % Size.MASK_WORD).astype(mx.uint64)).astype(mx.uint32)


def token_stats(source: Distribution, draw: Draw, group: mx.distributed.Group) -> Results:
    with on_stream(source.stream):
        shape = source.logits.shape[:-1]
        positions = math.prod(shape)
        shard = Shard.of(source, group)
        keys, race_keys = (None, None) if draw.keys is None else _own_keys(draw.keys, group)
        own_draw = draw._replace(keys=keys, token_ids=shard.local(draw.token_ids))
        drawn, scored = own_draw.statistics(shard.source)

        # A shard's time in the race for the draw; _merge scales it from its peak to the global one.
        time = mx.ones(shape)
        if race_keys is not None:
            first_position = source["first_position"] or 0
            times = race_times(race_keys, positions, 1, first_position).reshape(shape)
            # A shard that the filters leave nothing of never wins.
            time = mx.where(mx.isnan(drawn.entropy), math.inf, times * drawn.greedy_confidence)
        fields = scored._asdict() | {
            "sampled_ids": scored.sampled_ids + shard.first_id,
            "greedy_ids": scored.greedy_ids + shard.first_id,
            "time": time,
        }
        del fields["log_normalizer"]
        shards = shard.exchange(**{name: x.flatten() for name, x in fields.items()})

        drawn_at = scored_at = shard.setting("temperature")
        if draw.score_temperature is not None:
            scored_at = per_position(draw.score_temperature, positions)
        merged = _merge(shards, drawn_at, scored_at, source["softcap"], draw.token_ids)
        return TOKEN_STATS.Results(**{name: x.reshape(shape) for name, x in merged.items()})


def _own_keys(keys: mx.array, group: mx.distributed.Group) -> tuple[mx.array, mx.array]:
    """Two keys per row that are independent of the other ranks', even from the same ``keys``."""
    split = mx.vmap(lambda key: mx.random.split(key, 2 * group.size()))(keys)
    return split[:, 2 * group.rank()], split[:, 2 * group.rank() + 1]


class Masses:
    """How the mass is shared among shards. Arrays are ``[positions, ranks or 1]``."""

    def __init__(
        self, peak: mx.array, greedy_confidence: mx.array, temperature: Setting, softcap: float
    ) -> None:
        self.is_empty = mx.equal(peak, -math.inf)
        self.peak = peak.max(axis=1, keepdims=True)
        self.best = capped(self.peak, softcap)
        self._gap = capped(peak, softcap) - self.best
        # A shard's greedy confidence is one over its mass, in units of its own peak's weight.
        mass = mx.where(self.is_empty, 0, self.peak_weight(temperature) / greedy_confidence)
        total = mass.sum(axis=1, keepdims=True)
        self.total = mx.where(total > 0, total, math.nan)
        self.share = mass / self.total

    def peak_weight(self, temperature: Setting) -> mx.array:
        return mx.exp(self._gap / scoring_temperature(temperature))


def _merge(
    shards: dict[str, mx.array],
    draw_temperature: Setting,
    score_temperature: Setting,
    softcap: float,
    token_ids: mx.array | None,
) -> dict[str, mx.array]:
    masses = Masses(shards["peak"], shards["greedy_confidence"], score_temperature, softcap)
    share = masses.share

    def pick(values: mx.array, rank: mx.array) -> mx.array:
        return mx.take_along_axis(values, rank, axis=1)

    entropy = mx.where(mx.equal(share, 0), 0, share * (shards["entropy"] - mx.log(share)))
    # Formed so that a sampled greedy token gets exactly the greedy confidence.
    odds = shards["sampled_confidence"] / shards["greedy_confidence"]
    weight = mx.where(masses.is_empty, 0, masses.peak_weight(score_temperature) * odds)
    confidence = weight / masses.total

    greedy_rank = mx.argmax(shards["peak"], axis=1, keepdims=True)
    if token_ids is None:
        speed = mx.where(masses.is_empty, 0, masses.peak_weight(draw_temperature) / shards["time"])
        rank = mx.where(draw_temperature > 0, mx.argmax(speed, axis=1, keepdims=True), greedy_rank)
        token_ids, confidence = pick(shards["sampled_ids"], rank), pick(confidence, rank)
    return {
        "sampled_ids": token_ids.astype(mx.int32),
        # Of given tokens, only the shard that holds one gives it any confidence.
        "sampled_confidence": confidence.sum(axis=1),
        "greedy_ids": pick(shards["greedy_ids"], greedy_rank),
        "greedy_confidence": 1 / masses.total,
        "entropy": entropy.sum(axis=1),
        "log_normalizer": masses.best / scoring_temperature(score_temperature)
        + mx.log(masses.total),
        "peak": masses.peak,
    }
