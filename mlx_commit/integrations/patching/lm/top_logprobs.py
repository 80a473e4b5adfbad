"""The top log-probabilities that mlx-lm's server reports with each token."""

import math
from collections.abc import Iterator
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from mlx_commit import top_tokens
from mlx_commit.integrations.patching import payoff, trials
from mlx_commit.integrations.patching.hook import Declined, Function, Hook
from mlx_commit.integrations.patching.host_draw import MOST_TOP_TOKENS


def format_top_logprobs(logprobs: mx.array, top_n: int, tokenizer: Any) -> Any:
    if top_n <= 0:
        return NotImplemented
    if not (top_n <= logprobs.size and payoff.can_read(logprobs)):
        return payoff.ODD_INPUT
    if top_n > MOST_TOP_TOKENS:
        return payoff.TOO_MANY
    best = top_tokens(logprobs, top_n)
    # The host's own numbers, so that they equal the one that it reports for the chosen token.
    values: Any = logprobs[best.ids].tolist()
    ids: Any = best.ids.tolist()
    # The host fills the list up with impossible tokens, and ranks those around a NaN.
    if not all(map(math.isfinite, best.logprobs.tolist())):  # type: ignore[arg-type]
        return Declined("top logprobs that are not finite")
    rows = zip(ids, tokenizer.convert_ids_to_tokens(ids), values, strict=True)
    return tuple({"id": id_, "token": text, "logprob": value} for id_, text, value in rows)


def _try(format_top: Function) -> Iterator[Any]:
    tokenizer = SimpleNamespace(convert_ids_to_tokens=lambda ids: [f"<{i}>" for i in ids])
    found = format_top(trials.logprobs()[0], 3, tokenizer)
    # The host partitions, which leaves the order open.
    yield type(found), sorted(found, key=itemgetter("id"))


HOOKS = (
    Hook(
        "mlx_lm.server:_format_top_logprobs",
        format_top_logprobs,
        _try,
        optional=True,
        gain="faster top logprobs",
    ),
)
