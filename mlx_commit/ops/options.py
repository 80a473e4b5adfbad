"""The keywords that turn logits into a distribution, and their checks."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any, TypeAlias, TypedDict, TypeVar

import mlx.core as mx

from ..backends.streams import StreamOrDevice
from .arguments import (
    CONSTANT_TYPES,
    all_integers,
    by_row,
    describe,
    from_numpy,
    id_tuple,
    integer,
    number,
)

Number: TypeAlias = float | mx.array
IdList: TypeAlias = Sequence[int] | mx.array
Op = TypeVar("Op", bound=Callable[..., Any])

_SMALLEST_NORMAL = 2.0**-126
_LARGEST = 2.0**126
_LONGEST_REMEMBERED = 1024


class Options(TypedDict, total=False):
    """What every op on logits takes, in the order in which it applies. None is off.

    Apart from the softcap, a number may be an array with one value for each batch row, and a list
    of ids may be an array ``[batch, n]``, padded with -1.

    Attributes:
        softcap: Logits become ``softcap * tanh(logits / softcap)``.
        allowed: A grammar's bitmask, with token ``i`` at bit ``i % 32`` of word ``i // 32``.
        suppress_ids: Tokens that get probability 0.
        logit_bias: ``{id: bias}``, or a pair of arrays ``(ids, biases)``.
        recent_ids: The tokens that the three penalties act on.
        generated_ids: If given, the presence and frequency penalties count these instead.
        repetition_penalty: Divides a recent token's logit if positive, and else multiplies it.
        presence_penalty: Is taken from a recent token's logit once.
        frequency_penalty: Is taken from it once for each time that it occurs.
        temperature: Divides all. At 0 the sample is the greedy token, and the floats are those
            of temperature 1, which is the default.
        top_k: Keep this many of the best tokens. 0 keeps all.
        top_p: Keep the fewest best tokens that hold this share of the probability.
        min_p: Keep the tokens at least this many times as likely as the best.
    """

    softcap: float | None
    allowed: mx.array | None
    suppress_ids: IdList | None
    logit_bias: Mapping[int, float] | tuple[mx.array, mx.array] | None
    recent_ids: IdList | None
    generated_ids: IdList | None
    repetition_penalty: Number | None
    presence_penalty: Number | None
    frequency_penalty: Number | None
    temperature: Number
    top_k: int | mx.array | None
    top_p: Number | None
    min_p: Number | None


PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
OFF = {"temperature": 1.0, "softcap": 0.0, **PENALTIES, **FILTERS}


def lists_options(op: Op) -> Op:
    """Show each option in the op's signature, for ``help`` and for other introspection."""
    signature = inspect.signature(op)
    *own, _ = signature.parameters.values()
    keyword = inspect.Parameter.KEYWORD_ONLY
    options = [
        inspect.Parameter(name, keyword, default=1.0 if name == "temperature" else None)
        for name in Options.__annotations__
    ]
    op.__signature__ = signature.replace(parameters=own + options)  # type: ignore[attr-defined]
    return op


def checked_options(
    op: str,
    options: Mapping[str, Any],
    shape: tuple[int, ...],
    stream: StreamOrDevice,
    sharded: bool,
) -> tuple[dict[str, Any], dict[str, mx.array]]:
    """The options for logits of this shape, as the kernels' settings and their operands by name.

    A shard cannot know the whole vocabulary, so its ids and its ``top_k`` have no maximum.
    """
    is_constant = stream is None and CONSTANT_TYPES.issuperset(map(type, options.values()))
    return (_remembered if is_constant else _checked)(op, shape, stream, sharded, **options)


def _checked(
    op: str, shape: tuple[int, ...], stream: StreamOrDevice, sharded: bool, /, **options: Any
) -> tuple[dict[str, Any], dict[str, mx.array]]:
    check = _Checks(op, shape, sharded, stream)
    values: dict[str, Any] = {}
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"{op}() got an unexpected keyword argument {name!r}")
        if name == "logit_bias" and value is not None:
            values["bias_ids"], values["biases"] = check.logit_bias(value)
        elif value is not None or name == "temperature":
            values[name] = getattr(check, name)(name, value)

    given = [(name, values[name]) for name in PENALTIES if name in values]
    penalties = [name for name, x in given if isinstance(x, mx.array) or x != OFF[name]]
    if not penalties:
        values.pop("recent_ids", None)
        values.pop("generated_ids", None)
    elif "recent_ids" not in values and (
        "generated_ids" not in values or penalties[0] == "repetition_penalty"
    ):
        raise ValueError(f"[{op}] {penalties[0]} needs recent_ids, the ids to penalise.")
    arrays = {name: x for name, x in values.items() if isinstance(x, mx.array)}
    numbers = {name: x for name, x in values.items() if name not in arrays}
    return {"vocab": shape[-1], "first_position": 0, **OFF, **numbers}, arrays


_remembered = lru_cache(maxsize=256, typed=True)(_checked)


def checked_temperature(
    op: str, name: str, value: Any, batch: int, stream: StreamOrDevice
) -> Number:
    if isinstance(value, mx.array):
        return by_row(op, name, value, batch, stream)
    if not (isinstance(value, float | int | Real) and float(value) >= 0):
        raise ValueError(f"[{op}] {name} must be a number >= 0 or an mx.array, not {value!r}.")
    return _in_float32(float(value)) if 0 < float(value) < math.inf else float(value)


class _Checks:
    """A method for each option, which returns it in the form that the kernels take."""

    def __init__(
        self, op: str, shape: tuple[int, ...], sharded: bool, stream: StreamOrDevice
    ) -> None:
        self.op, self.shape, self.sharded, self.stream = op, shape, sharded, stream
        self.limit = 2**31 if sharded else shape[-1]

    def temperature(self, name: str, value: Any) -> Number:
        return checked_temperature(self.op, name, value, self.shape[0], self.stream)

    def softcap(self, name: str, value: Any) -> float:
        return _in_float32(number(self.op, name, value, 0, above=True))

    def top_k(self, name: str, value: Any) -> int | mx.array:
        if isinstance(value, mx.array):
            return by_row(self.op, name, value, self.shape[0], self.stream, integers=True)
        return int(value) if integer(self.op, name, value, 0) < self.limit else 0

    def top_p(self, name: str, value: Any) -> Number:
        return self._number(name, value, 0, 1, above=True)

    def min_p(self, name: str, value: Any) -> Number:
        return self._number(name, value, 0, 1)

    def repetition_penalty(self, name: str, value: Any) -> Number:
        return self._number(name, value, 0, math.inf, above=True)

    def presence_penalty(self, name: str, value: Any) -> Number:
        return self._number(name, value, -_LARGEST, _LARGEST)

    frequency_penalty = presence_penalty

    def recent_ids(self, name: str, ids: Any) -> mx.array | None:
        if isinstance(ids, mx.array):
            return self._id_lists(name, ids)
        return _one_list(self._host_ids(name, ids), mx.int32)

    def generated_ids(self, name: str, ids: Any) -> mx.array | None:
        """An empty list still keeps the two penalties away from `recent_ids`."""
        lists = self.recent_ids(name, ids)
        return _one_list((-1,), mx.int32) if lists is None else lists

    def suppress_ids(self, name: str, ids: Any) -> mx.array | None:
        if isinstance(ids, mx.array):
            return self._id_lists(name, ids)
        values = self._host_ids(name, ids)
        if len(values) >= self.limit and len(set(values)) == self.limit:
            raise ValueError(f"[{self.op}] {name} covers the whole vocabulary. Leave a token.")
        return _one_list(values, mx.int32)

    def logit_bias(self, value: Any) -> tuple[mx.array | None, mx.array | None]:
        name = "logit_bias"
        if isinstance(value, Mapping):
            biases = tuple(
                -math.inf if x == -math.inf else number(self.op, name, x, -_LARGEST, _LARGEST)
                for x in value.values()
            )
            return _one_list(self._host_ids(name, value), mx.int32), _one_list(biases, mx.float32)
        pair: Any = value if isinstance(value, tuple | list) and len(value) == 2 else (None, None)
        if not all(isinstance(x, mx.array) for x in pair) or pair[0].shape != pair[1].shape:
            raise ValueError(
                f"[{self.op}] {name} must be a dict from ids to biases, or a pair of arrays "
                "(ids, biases) of one shape."
            )
        ids = self._id_lists(name, pair[0])
        if ids is None:
            return None, None
        return ids, self._lists(name, pair[1].astype(mx.float32, stream=self.stream))

    def allowed(self, name: str, mask: Any) -> mx.array:
        mask = from_numpy(mask)  # Grammar libraries fill NumPy arrays.
        if not isinstance(mask, mx.array) or mask.dtype not in (mx.int32, mx.uint32):
            raise ValueError(
                f"[{self.op}] {name} must be a bitmask of int32 or uint32 words, "
                f"not {describe(mask)}."
            )
        if mask.shape[-1:] == (0,):
            raise ValueError(f"[{self.op}] {name} has no words, so it allows no token.")
        words = self._lists(name, mask)
        vocab = self.shape[-1]
        # Up to seven words may be padding. A shard does not know how many tokens there are.
        if not self.sharded and max(vocab / 2, min(vocab, 8), 2) <= words.shape[-1] < 2 * vocab:
            raise ValueError(
                f"[{self.op}] {name} has {words.shape[-1]} words for {vocab} tokens, so it is not "
                "a bitmask. Pack 32 tokens into each word, with token i at bit i % 32 of word "
                "i // 32."
            )
        return words if words.dtype == mx.uint32 else words.view(mx.uint32, stream=self.stream)

    def _number(
        self, name: str, value: Any, low: float, high: float, above: bool = False
    ) -> Number:
        if isinstance(value, mx.array):
            return by_row(self.op, name, value, self.shape[0], self.stream)
        checked = number(self.op, name, value, low, high, above=above)
        return _in_float32(checked) if above else checked

    def _host_ids(self, name: str, ids: Any) -> tuple[int, ...]:
        values = id_tuple(self.op, name, ids)
        for value in (min(values), max(values)) if values else ():
            if not 0 <= value < self.limit:
                raise ValueError(
                    f"[{self.op}] {name} holds {value}, but ids run from 0 to {self.limit - 1}."
                )
        return values

    def _id_lists(self, name: str, ids: mx.array) -> mx.array | None:
        if ids.size == 0:
            return None
        if not all_integers(ids):
            raise ValueError(f"[{self.op}] {name} must be integers, not {describe(ids)}.")
        return self._lists(name, ids)

    def _lists(self, name: str, lists: mx.array) -> mx.array:
        """One list for all, one for each row, or one for each position."""
        batch, positions = self.shape[0], self.shape[:-1]
        if lists.ndim == 0 or lists.shape[:-1] not in ((), (1,), (batch,), positions):
            by_position = ", ".join(map(str, positions))
            shapes = dict.fromkeys(["(n,)", f"({batch}, n)", f"({by_position}, n)"])
            raise ValueError(
                f"[{self.op}] {name} must have the shape {' or '.join(shapes)}, not {lists.shape}."
            )
        return lists if lists.ndim > 1 else mx.expand_dims(lists, 0, stream=self.stream)


def _in_float32(positive: float) -> float:
    """Keep a number and its reciprocal from rounding to zero or infinity."""
    return min(max(positive, _SMALLEST_NORMAL), _LARGEST)


def _one_list(values: tuple[Any, ...], dtype: mx.Dtype) -> mx.array | None:
    """Only short lists are remembered, or requests with long ones would fill the memory."""
    return (_remembered_list if len(values) <= _LONGEST_REMEMBERED else _new_list)(values, dtype)


def _new_list(values: tuple[Any, ...], dtype: mx.Dtype) -> mx.array | None:
    return mx.array([values], dtype) if values else None


_remembered_list = lru_cache(maxsize=64)(_new_list)
