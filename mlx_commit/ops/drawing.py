"""What `token_stats` takes beyond the options: what to draw with, and what to report."""

import math
from typing import Any, NamedTuple, Self

import mlx.core as mx

from ..backends.streams import StreamOrDevice
from ..contract.logits import TOKEN_STATS
from ..contract.schema import Results
from .arguments import all_integers, require_shape
from .distribution import Distribution
from .options import Number, checked_temperature


class Draw(NamedTuple):
    keys: mx.array | None  # [1 or batch, 2], or None if nothing is drawn
    token_ids: mx.array | None
    score_temperature: Number | None
    score_unfiltered: bool

    @classmethod
    def of(
        cls,
        op: str,
        source: Distribution,
        shape: tuple[int, ...],
        key: mx.array | None,
        token_ids: mx.array | None,
        score_temperature: Number | None,
        score_unfiltered: bool | None,
    ) -> Self:
        """Check the arguments. ``shape`` is that of the positions, as the user gave them."""
        batch, stream = source.logits.shape[0], source.stream
        if score_temperature is not None:
            score_temperature = checked_temperature(
                op, "score_temperature", score_temperature, batch, stream
            )
            if isinstance(drawn_at := source["temperature"], mx.array):
                # A row whose own temperature is out of range stays unusable.
                is_valid = mx.greater_equal(drawn_at, 0, stream=stream)
                score_temperature = mx.where(is_valid, score_temperature, math.nan, stream=stream)
        if token_ids is not None:
            require_shape(op, "token_ids", token_ids, shape)
            if not all_integers(token_ids):
                raise ValueError(f"[{op}] token_ids must be integers, not {token_ids.dtype}.")
            if not shape:
                token_ids = mx.expand_dims(token_ids, 0, stream=stream)
        keys = checked_keys(op, source, key, needed=token_ids is None)
        return cls(keys, token_ids, score_temperature, bool(score_unfiltered))

    @property
    def rescores(self) -> bool:
        return self.score_unfiltered or self.score_temperature is not None

    def statistics(self, filtered: Distribution) -> tuple[Results, Results]:
        """The kernel's results for the distribution of the draw, and for that of the scores."""
        drawn = filtered.launch(TOKEN_STATS, keys=self.keys, token_ids=self.token_ids)
        scored = filtered
        if self.score_unfiltered and filtered["cutoff"] is not None:
            scored = scored.unfiltered()
        if self.score_temperature is not None:
            scored = scored.changed(temperature=self.score_temperature)
        if scored is filtered:
            return drawn, drawn
        # Without keys the tokens are known already, and the lazy first pass is never run.
        token_ids = self.token_ids if self.keys is None else drawn.sampled_ids
        return drawn, scored.launch(TOKEN_STATS, token_ids=token_ids)


def next_key(stream: StreamOrDevice = None) -> mx.array:
    """Take the key that ``mx.random`` would use next on this thread, as ``[1, 2]``."""
    state: Any = mx.random.state
    key = mx.random.split(state[0], stream=stream)[1:]
    # Never evaluated: building a draw advances the state, and this one is the quickest to build.
    mx.random.permutation(1, stream=stream)
    return key


def checked_keys(
    op: str, source: Distribution, key: mx.array | None, needed: bool = True
) -> mx.array | None:
    """``[1 or batch, 2]``, or None if nothing is drawn."""
    batch, stream, temperature = source.logits.shape[0], source.stream, source["temperature"]
    draws = needed and (isinstance(temperature, mx.array) or temperature > 0)
    if key is None:
        return next_key(stream) if draws else None
    if (
        not isinstance(key, mx.array)
        or key.dtype != mx.uint32
        or key.shape not in ((2,), (batch, 2))
    ):
        raise ValueError(
            f"[{op}] key must come from mx.random.key, or from mx.random.split with one "
            f"key per batch row: uint32 of shape (2,) or ({batch}, 2)."
        )
    if not draws:
        return None
    return key if key.ndim == 2 else mx.expand_dims(key, 0, stream=stream)
