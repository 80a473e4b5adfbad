"""Checks of the loops' arguments, and of what a model returns."""

import operator
from collections.abc import Iterable
from typing import Any, TypeVar

import mlx.core as mx

from mlx_commit.contract.constants import INT32_MAX
from mlx_commit.decoding.protocols import TokenIds

Checked = TypeVar("Checked")


def checked_ids(name: str, token_ids: Any, lowest: int = 0) -> TokenIds:
    """Any iterable or array of token ids, as a tuple of ints."""
    given = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ValueError(
            f"{name} must be a sequence of token ids, such as (2,), not {type(given).__name__}"
        )
    try:
        ids = tuple(map(operator.index, given))
    except TypeError as error:
        raise ValueError(f"{name} must hold integer token ids: {error}") from None
    for token in (min(ids), max(ids)) if ids else ():
        if not lowest <= token <= INT32_MAX:
            raise ValueError(f"{name} holds {token}, but token ids run from 0 to {INT32_MAX}")
    return ids


def require_type(name: str, value: Any, kind: type[Checked]) -> Checked:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def require_function(name: str, value: Any) -> None:
    if not callable(value):
        raise ValueError(f"{name} must be a function, not {type(value).__name__}")


def one_per_row(name: str, value: Any, rows: int) -> list[Any]:
    """A list with a value for each row, from such a list or from one value for all."""
    if not isinstance(value, list | tuple):
        return [value] * rows
    if len(value) != rows:
        raise ValueError(f"got {len(value)} {name} for {rows} prompts")
    return list(value)


def check_logits(logits: Any, *leading: int, who: str = "model") -> None:
    if isinstance(logits, mx.array) and logits.shape[:-1] == leading:
        return
    expected = f"[{', '.join(map(str, leading))}, vocab]"
    if isinstance(logits, mx.array):
        raise ValueError(f"the {who} returned logits of shape {list(logits.shape)}, not {expected}")
    raise ValueError(
        f"the {who} returned a {type(logits).__name__}; its logits must be one mx.array {expected}"
    )
