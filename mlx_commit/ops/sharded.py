"""Ops over a vocabulary that is sharded across the ranks of a group.

Each rank describes its own shard. The ranks exchange a few numbers per position, and each merges
them in the same way, so all get the same result. Exchanges must run in the same order on every
rank, so each depends on the one before.
"""

import math
from typing import NamedTuple, Self

import mlx.core as mx

from ..backends.fallback.by_row import Setting, and_within, per_position, varies
from ..backends.fallback.edits import capped
from ..backends.fallback.scores import min_p_cutoff, scoring_temperature
from ..backends.fallback.softmax import race_times
from ..backends.streams import on_stream
from ..contract.constants import Size
from ..contract.logits import TOKEN_STATS
from ..contract.logprobs import TOP_TOKENS
from ..contract.schema import Results
from .distribution import Distribution
from .drawing import Draw

# Each rank sends this many logits for each position, at most.
_LARGEST_TOP_K = 65536


def check_filters(op: str, shard: Distribution) -> None:
    if shard.is_on("top_p"):
        raise ValueError(
            f"[{op}] top_p ranks the whole vocabulary, so it cannot be used with group. "
            "Use top_k or min_p, or gather the logits first."
        )
    if shard.numbers["top_k"] > _LARGEST_TOP_K:
        raise ValueError(f"[{op}] top_k can be at most {_LARGEST_TOP_K} with group. 0 keeps all.")


class Shard(NamedTuple):
    """This rank's part of a distribution, with local ids and with the whole one's cutoff."""

    source: Distribution
    first_id: mx.array
    last_exchange: mx.array
    group: mx.distributed.Group

    @classmethod
    def of(cls, source: Distribution, group: mx.distributed.Group) -> Self:
        vocab = source.logits.shape[-1]
        sizes = _gathered(mx.array([vocab]), source.logits, group)
        shard = cls(source, sizes[: group.rank()].sum(), sizes, group)
        lists = "suppress_ids", "recent_ids", "generated_ids", "bias_ids"
        local = {name: shard.local(source[name]) for name in lists}
        if (allowed := source["allowed"]) is not None:
            local["allowed"] = _bits_from(allowed, shard.first_id, vocab)
        source = source.changed(**local)
        if source["softcap"] and source.adjusts:
            # A shard that adjusts a token works with capped logits, so all of them must.
            ids, biases = source["bias_ids"], source["biases"]
            source = source.changed(
                bias_ids=_and_zero(mx.array([[0]]) if ids is None else ids),
                biases=_and_zero(mx.array([[0.0]]) if biases is None else biases),
            )
        return shard._replace(source=source.edited())._cut()

    @property
    def softcap(self) -> float:
        """The one that the kernels' peaks and cutoffs have yet to go through."""
        return 0.0 if self.source.adjusts else float(self.source["softcap"])

    def local(self, ids: mx.array | None) -> mx.array | None:
        return None if ids is None else ids.astype(mx.int64) - self.first_id

    def exchange(self, **fields: mx.array) -> dict[str, mx.array]:
        """Every rank's 32-bit arrays of one shape, each with the ranks as a new last axis."""
        # As integers, since a GPU may flush a float whose bits are a small id to zero.
        words = mx.stack([mx.stop_gradient(x).view(mx.uint32) for x in fields.values()])
        gathered = mx.moveaxis(_gathered(words[None], self.last_exchange, self.group), 0, -1)
        return {name: gathered[i].view(x.dtype) for i, (name, x) in enumerate(fields.items())}

    def setting(self, name: str) -> Setting:
        """A number, or ``[positions or 1, 1]``."""
        return per_position(self.source[name], math.prod(self.source.logits.shape[:-1]))

    def share(self) -> mx.array:
        """This shard's part of each position's mass."""
        own = self.source.launch(TOKEN_STATS)
        shards = self.exchange(peak=own.peak.flatten(), confidence=own.greedy_confidence.flatten())
        temperature, softcap = self.setting("temperature"), self.softcap
        masses = Masses(shards["peak"], shards["confidence"], temperature, softcap)
        return masses.share[:, self.group.rank()].reshape(own.peak.shape)

    def _cut(self) -> Self:
        """Both filters follow from the best logits of each shard."""
        source = self.source
        if not (source.is_on("top_k") or source.is_on("min_p")):
            return self
        top_k, min_p = self.setting("top_k"), self.setting("min_p")
        count = Size.MOST_TOP_TOKENS.value if varies(top_k) else max(top_k, 1)
        uncut = source.changed(min_p=0.0, count=count)
        fused = uncut.launch_fused(TOP_TOKENS) if count <= Size.MOST_TOP_TOKENS else None
        own = (fused or uncut.launch(TOP_TOKENS, False)).leading_logits.reshape(-1, count)
        logits = mx.flatten(self.exchange(logits=own)["logits"], 1)

        best = logits.max(axis=1, keepdims=True)
        temperature = scoring_temperature(self.setting("temperature"))
        cutoff = min_p_cutoff(min_p, best, temperature, self.softcap)
        place = mx.clip(mx.array(top_k).astype(mx.int64), 1, count).reshape(-1, 1) - 1
        kth = mx.take_along_axis(mx.sort(logits, axis=1)[:, ::-1], place, axis=1)
        cutoff = mx.maximum(cutoff, mx.where(top_k > 0, kth, -math.inf))

        valid = and_within(and_within(True, min_p, 0, 1), top_k, 0, count)
        unfiltered = mx.where(valid, mx.full(best.shape, -math.inf), math.nan)
        shape = source.logits.shape[:-1]
        cutoffs = {"cutoff": mx.maximum(cutoff, unfiltered), "unfiltered": unfiltered}
        cut = uncut.changed(**{name: x.reshape(shape) for name, x in cutoffs.items()})

        def pure_cutoff() -> mx.array:
            """Moved with the token that sits on it, if any. That takes no further exchange."""
            again = uncut.launch(TOP_TOKENS, False).leading_logits.reshape(-1, count)
            on_it = mx.where(mx.equal(own, cutoffs["cutoff"]), again, math.inf).min(axis=1)
            return mx.where(on_it < math.inf, on_it, cutoffs["cutoff"][:, 0]).reshape(shape)

        source = cut.with_origin(fused is not None, pure_cutoff)
        return self._replace(source=source, last_exchange=logits)


def _gathered(message: mx.array, earlier: mx.array, group: mx.distributed.Group) -> mx.array:
    later = mx.depends(message, earlier)
    assert isinstance(later, mx.array)
    return mx.distributed.all_gather(later, group=group)


def _and_zero(lists: mx.array) -> mx.array:
    return mx.pad(lists, [*[(0, 0)] * (lists.ndim - 1), (0, 1)])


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
            first_position = source["first_position"]
            times = race_times(race_keys, positions, 1, first_position).reshape(shape)
            # A shard that the filters leave nothing of never wins.
            time = mx.where(mx.isnan(drawn.entropy), math.inf, times * drawn.greedy_confidence)
        fields = scored._asdict() | {
            "sampled_ids": scored.sampled_ids + shard.first_id,
            "greedy_ids": scored.greedy_ids + shard.first_id,
            "time": time,
        }
        del fields["log_normalizer"]
        if shard.softcap != source["softcap"]:
            greedy = mx.stop_gradient(scored.greedy_ids)[..., None]
            fields["raw_peak"] = mx.take_along_axis(source.logits, greedy, -1).astype(mx.float32)
        shards = shard.exchange(**{name: x.flatten() for name, x in fields.items()})

        drawn_at = scored_at = shard.setting("temperature")
        if draw.score_temperature is not None:
            scored_at = per_position(draw.score_temperature, positions)
        merged = _merge(shards, drawn_at, scored_at, shard.softcap, draw.token_ids)
        return TOKEN_STATS.Results(**{name: x.reshape(shape) for name, x in merged.items()})


def top_tokens(source: Distribution, count: int, group: mx.distributed.Group) -> Results:
    with on_stream(source.stream):
        shard = Shard.of(source, group)
        own = shard.source.leaders(count)
        fields = own._asdict() | {"ids": own.ids + shard.first_id}
        shards = shard.exchange(**{name: x.reshape(-1, count) for name, x in fields.items()})
        temperature, softcap = shard.setting("temperature"), shard.softcap
        peaks, confidence = shards["leading_logits"][:, 0], mx.exp(shards["logprobs"][:, 0])
        masses = Masses(peaks, confidence, temperature, softcap)

        # Rank by rank, so that a stable sort leaves ties in the order of their ids.
        ids, logits = (mx.flatten(shards[x].swapaxes(1, 2), 1) for x in ("ids", "leading_logits"))
        best = mx.argsort(-logits, axis=1)[:, :count]
        ids, logits = (mx.take_along_axis(x, best, axis=1) for x in (ids, logits))
        exists = logits > -math.inf
        gaps = (capped(logits, softcap) - masses.best) / scoring_temperature(temperature)
        merged = {
            "ids": mx.where(masses.total > 0, mx.where(exists, ids, -1), 0),
            "logprobs": mx.where(exists, gaps, -math.inf) - mx.log(masses.total),
            "leading_logits": logits,
        }
        return TOP_TOKENS.Results(**{name: x.reshape(own.ids.shape) for name, x in merged.items()})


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

    peaks = shards["peak"]
    if "raw_peak" in shards:  # Of the peaks that a softcap has made equal, the highest wins.
        peaks = mx.where(mx.equal(peaks, masses.peak), shards["raw_peak"], -math.inf)
    greedy_rank = mx.argmax(peaks, axis=1, keepdims=True)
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
