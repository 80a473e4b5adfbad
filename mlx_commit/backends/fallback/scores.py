"""From logits to softmax weights. Arrays are [positions, vocab] or [positions, 1].

MLX computes an elementwise op in its input's memory if nothing else reads that input. So the large
arrays here have one reader wherever they can.

Every derivative reaches the logits through `Softmax.wide`. By two ways, its parts would be rounded
to the logits' type before they cancel.
"""

import math
from functools import cached_property

import mlx.core as mx

from ...contract.schema import Operands
from .by_row import Setting, Settings, and_within, per_position, varies, where_on
from .edits import FLOAT_MAX, capped, edited, remaining_softcap

# Sums go level by level, this many terms at a time, which bounds their rounding error.
FAN_IN = 64
_HIGHEST_ORDINARY_TEMPERATURE = 1e30
# Its weight is 0, and a derivative can multiply it without overflowing.
_LOWEST_GAP = -1e3


def scoring_temperature(temperature: Setting) -> Setting:
    """1 in place of 0, and NaN in place of a negative one."""
    if not varies(temperature):
        return temperature or 1.0
    return mx.where(temperature > 0, temperature, mx.where(temperature >= 0, 1, math.nan))


def min_p_cutoff(
    min_p: Setting, peak: mx.array, temperature: Setting, softcap: Setting
) -> mx.array:
    """The logit whose probability is ``min_p`` times that of ``peak``."""
    min_p = mx.array(min_p)
    drop = temperature * mx.log(min_p)

    def before_cap() -> mx.array:
        level = mx.maximum(mx.tanh(peak / softcap) + drop / softcap, -1)
        return mx.minimum(softcap * mx.arctanh(level), peak)

    cutoff = where_on(softcap, before_cap, peak + drop)
    return mx.where(min_p >= 1, peak, mx.where(min_p > 0, cutoff, -math.inf))


class Softmax:
    """The distribution of each position. Each part is built when it is first asked for."""

    def __init__(self, given: Operands, settings: Settings, applies_min_p: bool = True) -> None:
        self.shape = given.logits.shape[:-1]
        self.raw_logits = given.logits
        self.has_softcap = bool(settings.softcap)
        self.softcap = remaining_softcap(given, settings.softcap)
        self.logits = edited(given, settings.softcap)
        self.given_temperature = per_position(settings.temperature, len(self.logits))
        self.temperature = scoring_temperature(self.given_temperature)
        self._cutoff = getattr(given, "cutoff", None)
        if self._cutoff is not None:
            self._cutoff = self._cutoff.reshape(-1, 1)
        min_p = per_position(settings.min_p, len(self.logits))
        if applies_min_p and (varies(min_p) or min_p):
            peak = self.logits.max(axis=1, keepdims=True).astype(mx.float32)
            cutoff = min_p_cutoff(min_p, peak, self.temperature, self.softcap)
            cutoff = mx.stop_gradient(mx.where(and_within(True, min_p, 0, 1), cutoff, math.nan))
            self._cutoff = cutoff if self._cutoff is None else mx.maximum(cutoff, self._cutoff)
        if self._cutoff is not None:
            self.logits = mx.where(self.logits < self._cutoff, -math.inf, self.logits)

    @cached_property
    def wide(self) -> mx.array:
        return self.logits.astype(mx.float32)

    @cached_property
    def block_peaks(self) -> mx.array:
        return in_blocks(mx.stop_gradient(self.logits), -math.inf).max(axis=2)

    @cached_property
    def peak(self) -> mx.array:
        return self.block_peaks.max(axis=1, keepdims=True).astype(mx.float32)

    def gaps(self, logits: mx.array, lowest: Setting = -FLOAT_MAX) -> mx.array:
        """The scores of these logits less the best score, which is the log of their weights."""
        logits = logits.astype(mx.float32)
        gaps = capped(logits, self.softcap) - capped(self.peak, self.softcap)
        temperature = self.temperature
        if self.has_softcap or varies(temperature) or temperature > _HIGHEST_ORDINARY_TEMPERATURE:
            # Neither a softcap nor a great temperature may lift a token that has no probability.
            scaled = mx.maximum(gaps, lowest) / temperature
            return mx.where(mx.equal(logits, -math.inf), -math.inf, scaled)
        return gaps if temperature == 1 else gaps / temperature

    @cached_property
    def log_weights(self) -> mx.array:
        """Finite, so that a weight of 0 can multiply them."""
        lowest = mx.stop_gradient(mx.maximum(_LOWEST_GAP * self.temperature, -FLOAT_MAX))
        return mx.maximum(self.gaps(self.wide, lowest), _LOWEST_GAP)

    @cached_property
    def weights(self) -> mx.array:
        return mx.exp(self.log_weights)

    @cached_property
    def levels(self) -> list[mx.array]:
        return sum_levels(self.weights)

    @cached_property
    def mass(self) -> mx.array:
        """The sum of the weights, where the peak's is 1. It is NaN at an unusable position."""
        return self.if_usable(self.levels[-1].sum(axis=2))

    def set_apart(self, ids: mx.array) -> mx.array:
        """The logit of one token at each position, without a second reader of `wide`.

        It is written into `wide`, so that its derivatives still meet in float32. Call this first.
        """
        inside = mx.clip(ids, 0, self.logits.shape[1] - 1)
        logits = mx.take_along_axis(self.logits, inside, axis=1).astype(mx.float32)
        self.wide = mx.put_along_axis(self.wide, inside, logits, axis=1)
        return logits

    def logprobs_of(self, ids: mx.array, logits: mx.array | None = None) -> mx.array:
        """An id outside the vocabulary has no probability. A token with none has no derivative."""
        ids = mx.stop_gradient(ids).astype(mx.int64).reshape(len(self.logits), -1)
        inside = mx.clip(ids, 0, self.logits.shape[1] - 1)
        if logits is None:
            logits = mx.take_along_axis(self.wide, inside, axis=1)
        is_barred = mx.logical_or(mx.not_equal(ids, inside), mx.equal(logits, -math.inf))
        log_mass = mx.log(self.mass)
        logprobs = self.gaps(mx.where(is_barred, self.peak, logits)) - log_mass
        return mx.where(is_barred, -math.inf - mx.stop_gradient(log_mass), logprobs)

    def if_usable(self, mass: mx.array) -> mx.array:
        usable = mass > 0
        if self._cutoff is not None:
            usable = mx.logical_and(usable, ~mx.isnan(self._cutoff))
        return mx.where(usable, mass, math.nan)

    def by_position(self, values: mx.array) -> mx.array:
        """`[positions, n]` in the shape of the logits."""
        return values.reshape(*self.shape, values.shape[1])


def in_blocks(values: mx.array, padding: float = 0) -> mx.array:
    """`[positions, groups, FAN_IN]`."""
    if missing := -values.shape[1] % FAN_IN:
        values = mx.pad(values, [(0, 0), (0, missing)], constant_values=padding)
    return mx.unflatten(values, 1, (values.shape[1] // FAN_IN, FAN_IN))


def sum_levels(values: mx.array) -> list[mx.array]:
    """A tree of partial sums, leaves first. Each level is in blocks."""
    levels = [in_blocks(values)]
    while levels[-1].shape[1] > 1:
        levels.append(in_blocks(levels[-1].sum(axis=2)))
    return levels


def total(values: mx.array) -> mx.array:
    return sum_levels(values)[-1].sum(axis=2)


def sums_before(values: mx.array) -> mx.array:
    """An exclusive cumulative sum along each row, with the accuracy of `total`."""
    if values.shape[1] <= FAN_IN:
        return mx.cumsum(values, axis=1, inclusive=False)
    blocks = in_blocks(values)
    within = mx.cumsum(blocks, axis=2, inclusive=False)
    return mx.flatten(within + sums_before(blocks.sum(axis=2))[..., None], 1)[:, : values.shape[1]]
