"""Logits and the options that turn them into a distribution, checked and ready to launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from typing import Any, TypeAlias

import mlx.core as mx

from ..backends import contract
from ..backends.contract import StreamOrDevice
from ..backends.dispatch import dispatch
from ..backends.settings import LOGIT_TYPES, Scoring
from .arguments import all_integers, id_tuple, integer, number

Temperature: TypeAlias = float | mx.array
TokenIds: TypeAlias = Sequence[int] | mx.array
# The inputs that all softmax kernels start with: logits, temperature, marks and cutoff.
Filtered: TypeAlias = tuple[mx.array, mx.array, mx.array | None, mx.array | None]

_SMALLEST_NORMAL = 2.0**-126
_LARGEST = 2.0**126
_ID_PADDING = 8


@dataclass(slots=True)
class Distribution:
    logits: mx.array  # [batch, ..., vocab]
    temperature: mx.array  # [1] or [batch]
    recent_ids: mx.array | None  # [1 or batch, n]
    suppress_ids: mx.array | None  # [n]
    settings: Scoring
    stream: StreamOrDevice

    def marks(self) -> mx.array | None:
        """Launch the pass that marks suppressed and repeated tokens, if there are any."""
        if self.recent_ids is None and self.suppress_ids is None:
            return None
        recent = _id_array((), 2) if self.recent_ids is None else self.recent_ids
        suppressed = _id_array((), 1) if self.suppress_ids is None else self.suppress_ids
        return dispatch(contract.mark_tokens, (recent, suppressed), self.settings, self.stream)[0]

    def filtered(self) -> Filtered:
        """Launch the passes that the filters need."""
        inputs = self.logits, self.temperature, self.marks()
        if self.settings.top_k or self.settings.top_p < 1 or self.settings.min_p:
            return *inputs, dispatch(contract.find_cutoff, inputs, self.settings, self.stream)[0]
        return *inputs, None

    def statistics(
        self,
        filtered: Filtered,
        keys: mx.array | None,
        token_ids: mx.array | None,
        score_temperature: mx.array | None,
    ) -> tuple[Sequence[mx.array], Sequence[mx.array]]:
        """The kernel's outputs at the temperature of the draw, and at that of the scores."""
        kernel = contract.token_stats
        drawn = dispatch(kernel, (*filtered, keys, token_ids), self.settings, self.stream)
        if score_temperature is None:
            return drawn, drawn
        logits, _, marks, cutoff = filtered
        # Without keys the tokens are known already, and the lazy first pass is never run.
        token_ids = token_ids if keys is None else drawn[0]
        inputs = logits, score_temperature, marks, cutoff, None, token_ids
        return drawn, dispatch(kernel, inputs, self.settings, self.stream)


def distribution(
    op: str,
    logits: mx.array,
    temperature: Temperature,
    softcap: float | None,
    edits: tuple[TokenIds | None, float | None, TokenIds | None],
    truncation: tuple[int | None, float | None, float | None],
    stream: StreamOrDevice,
    *,
    sharded: bool = False,
) -> Distribution:
    """Check every option. A shard cannot know the whole vocabulary, so its ids have no maximum."""
    suppress_ids, penalty, recent_ids = edits
    top_k, top_p, min_p = truncation
    _check_logits(op, logits)
    if logits.ndim == 1:
        logits = mx.expand_dims(logits, 0, stream=stream)
    batch, vocab = logits.shape[0], logits.shape[-1]
    id_limit = 2**31 if sharded else vocab

    settings = Scoring(penalty=1, top_p=1, vocab=vocab)
    if softcap is not None:
        settings.softcap = _in_float32(number(op, "softcap", softcap, 0, above=True))
    if top_k is not None and integer(op, "top_k", top_k, 0) < vocab:
        settings.top_k = top_k
    if top_p is not None:
        settings.top_p = _in_float32(number(op, "top_p", top_p, 0, 1, above=True))
    if min_p is not None:
        settings.min_p = number(op, "min_p", min_p, 0, 1)
    if penalty is not None:
        settings.penalty = _in_float32(number(op, "repetition_penalty", penalty, 0, above=True))
        if recent_ids is None and penalty != 1:
            raise ValueError(f"[{op}] repetition_penalty needs recent_ids, the ids to penalise.")

    recent = _recent_ids(op, recent_ids, batch, id_limit, stream)
    return Distribution(
        logits,
        temperature_rows(op, "temperature", temperature, batch, stream),
        recent if settings.penalty != 1 else None,
        _suppress_ids(op, suppress_ids, id_limit),
        settings,
        stream,
    )


def _check_logits(op: str, logits: Any) -> None:
    if not isinstance(logits, mx.array) or logits.dtype not in LOGIT_TYPES:
        found = logits.dtype if isinstance(logits, mx.array) else type(logits).__name__
        raise ValueError(
            f"[{op}] logits must be an mx.array of bfloat16, float16 or float32, not {found}."
        )
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"[{op}] logits must have shape [..., vocab >= 1], not {logits.shape}.")


def _in_float32(positive: float) -> float:
    """Keep a number and its reciprocal from rounding to zero or infinity."""
    return min(max(positive, _SMALLEST_NORMAL), _LARGEST)


def temperature_rows(
    op: str, name: str, temperature: Any, batch: int, stream: StreamOrDevice
) -> mx.array:
    if isinstance(temperature, mx.array):
        if temperature.shape not in ((), (1,), (batch,)):
            raise ValueError(
                f"[{op}] {name} must have one value per batch row, shape ({batch},), "
                f"not {temperature.shape}."
            )
        return mx.flatten(temperature.astype(mx.float32, stream=stream), stream=stream)
    if not (isinstance(temperature, float | int | Real) and float(temperature) >= 0):
        raise ValueError(
            f"[{op}] {name} must be a number >= 0 or an mx.array, not {temperature!r}."
        )
    return _temperature_array(float(temperature))


@lru_cache(maxsize=64)
def _temperature_array(temperature: float) -> mx.array:
    finite = 0 < temperature < math.inf
    return mx.array([_in_float32(temperature) if finite else temperature])


def _host_ids(op: str, name: str, ids: Any, limit: int) -> tuple[int, ...]:
    values = id_tuple(op, name, ids)
    for value in (min(values), max(values)) if values else ():
        if not 0 <= value < limit:
            raise ValueError(f"[{op}] {name} holds {value}, but ids run from 0 to {limit - 1}.")
    return values


@lru_cache(maxsize=64)
def _id_array(ids: tuple[int, ...], ndim: int) -> mx.array:
    """Padded, so that lists of any length share one GPU kernel."""
    padded = [*ids, *[-1] * (_ID_PADDING - len(ids))]
    return mx.array(padded if ndim == 1 else [padded], mx.int32)


def _suppress_ids(op: str, ids: TokenIds | None, limit: int) -> mx.array | None:
    if ids is None:
        return None
    if isinstance(ids, mx.array):
        if ids.size and (ids.ndim != 1 or not all_integers(ids)):
            raise ValueError(f"[{op}] suppress_ids must be 1-D integers, not {_describe(ids)}.")
        return ids if ids.size else None
    values = _host_ids(op, "suppress_ids", ids, limit)
    if len(values) >= limit and len(set(values)) == limit:
        raise ValueError(f"[{op}] suppress_ids covers the whole vocabulary. Leave a token.")
    return _id_array(values, 1) if values else None


def _recent_ids(
    op: str, ids: TokenIds | None, batch: int, limit: int, stream: StreamOrDevice
) -> mx.array | None:
    if ids is None:
        return None
    if not isinstance(ids, mx.array):
        values = _host_ids(op, "recent_ids", ids, limit)
        return _id_array(values, 2) if values else None
    if ids.size == 0:
        return None
    if ids.ndim == 0 or ids.shape[:-1] not in ((), (1,), (batch,)) or not all_integers(ids):
        raise ValueError(
            f"[{op}] recent_ids must be integers of shape (n,) or ({batch}, n), "
            f"not {_describe(ids)}."
        )
    return ids if ids.ndim == 2 else mx.expand_dims(ids, 0, stream=stream)


def _describe(array: mx.array) -> str:
    return f"{array.dtype} of shape {array.shape}"
