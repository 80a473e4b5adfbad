"""The top log-probabilities that mlx-lm's server reports with each token."""

from collections.abc import Iterator
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from mlx_commit import top_tokens
from mlx_commit.integrations.patching import probes
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.payoff import can_read
from mlx_commit.integrations.patching.sampling import MOST_TOP_TOKENS


def format_top_logprobs(logprobs: mx.array, top_n: int, tokenizer: Any) -> Any:
    if not (0 < top_n <= min(MOST_TOP_TOKENS, logprobs.size) and can_read(logprobs)):
        return NotImplemented
    best = top_tokens(logprobs, top_n).ids
    # The host's own numbers, so that they equal the one that it reports for the chosen token.
    values: Any = logprobs[best].tolist()
    ids: Any = best.tolist()
    if -1 in ids:  # The host fills the list up with impossible tokens.
        return NotImplemented
    rows = zip(ids, tokenizer.convert_ids_to_tokens(ids), values, strict=True)
    return tuple({"id": id_, "token": text, "logprob": value} for id_, text, value in rows)


def _probe(format_top: Function) -> Iterator[Any]:
    tokenizer = SimpleNamespace(convert_ids_to_tokens=lambda ids: [f"<{i}>" for i in ids])
    found = format_top(probes.logprobs()[0], 3, tokenizer)
    # The host partitions, which leaves the order open.
    yield type(found), sorted(found, key=itemgetter("id"))


HOOKS = (Hook("mlx_lm.server:_format_top_logprobs", format_top_logprobs, _probe, optional=True),)
