"""A request in one of mlx-lm's loops, and the tokens that its logits give at several positions."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx

from mlx_commit.integrations.patching import host_draw, payoff, samplers, swaps
from mlx_commit.integrations.patching.hook import Function
from mlx_commit.integrations.patching.host_draw import HostSampling, row_settings
from mlx_commit.integrations.patching.lm.constraint import Constraint
from mlx_commit.integrations.patching.lm.processors import is_known
from mlx_commit.ops.drawing import next_key

_log = logging.getLogger(__name__)
_GREEDY = HostSampling()


class Row:
    """`context` is the host's `TokenBuffer`, with the tokens that the processors see."""

    def __init__(
        self,
        sampler: Function,
        processors: Sequence[Function] | None,
        context: Any,
        seed: mx.array | None = None,
    ) -> None:
        self.sampler, self.processors, self._context = sampler, processors or (), context
        self.settings = settings_of(sampler)
        self.constraint = next((x for x in self.processors if isinstance(x, Constraint)), None)
        self.drawn = 0
        """The place in the output of the next token to be drawn."""
        self.tally: Counter[str] = Counter()
        self._seed = seed_for(sampler) if seed is None else seed

    @cached_property
    def may_draft(self) -> bool:
        """Anything else may remember its calls, and would see tokens that are taken back."""
        is_pure = all(x is self.constraint or is_known(x) for x in self.processors)
        return is_pure and self.settings is not None

    @property
    def context(self) -> mx.array:
        tokens: mx.array = self._context.tokens
        return tokens

    def feed(self, token_ids: mx.array) -> None:
        """The model has been given these tokens for good."""
        if self.processors and token_ids.size:
            self._context.update_and_fetch(token_ids)

    def processed(self, logits: mx.array, draft: mx.array | None = None) -> mx.array:
        """Logits `[1, vocab]` after the processors, for the token that follows `draft`."""
        if not self.processors:
            return logits
        guessed = 0 if draft is None else len(draft)
        tokens = self.context
        if draft is not None and guessed:
            tokens = mx.concatenate([tokens, draft.astype(tokens.dtype)])
        for process in self.processors:
            arguments = (guessed,) if process is self.constraint else ()
            logits = process(tokens, logits, *arguments)
        return logits

    def keys(self, count: int) -> list[list[int]]:
        """Of its next `count` draws."""
        high, low = self._key
        return [[high, (low + self.drawn + place) % 2**32] for place in range(count)]

    def count(self, path: str, **counts: int) -> None:
        self.tally.update(counts)
        swaps.tally(path, counts)

    def log(self) -> None:
        if payoff.on_trial.get() is None and self.tally:
            _log.info("mlx-commit: a request had %s", described(self.tally))

    @cached_property
    def _key(self) -> Any:
        return [0, 0] if self._seed is None else self._seed[0].tolist()


def settings_of(sampler: Function) -> HostSampling | None:
    """None for a sampler that must be called. Pure MLX draws more slowly than the host does."""
    settings = samplers.settings_of(sampler)
    return settings if settings and (payoff.is_fused() or not settings.temperature) else None


def seed_for(sampler: Function) -> mx.array | None:
    """A request's one share of MLX's random state, if we make its draws."""
    settings = settings_of(sampler)
    return next_key() if settings and settings.temperature else None


def described(tally: Counter[str]) -> str:
    return (
        f"{tally['tokens']} tokens in {tally['passes']} passes, "
        f"with {tally['kept']} of {tally['guessed']} guesses kept"
    )


def normalized(rows: Sequence[Row], logits: mx.array, drafts: Sequence[Any] = ()) -> mx.array:
    """The log-probabilities `[rows * n, vocab]` of logits `[rows, n, vocab]`, as the host's are.

    A row's positions past its draft repeat the last that counts.
    """
    if any(row.processors for row in rows):
        each = zip(rows, logits, drafts or [()] * len(rows), strict=True)
        logits = mx.concatenate([part for row in each for part in _processed(*row)])
    else:
        logits = logits.flatten(0, 1)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def _processed(row: Row, logits: mx.array, draft: Any) -> list[mx.array]:
    if not row.processors:
        return [logits]
    parts = [row.processed(logits[:1])]
    if len(draft):
        draft = mx.array(draft)
        parts += [row.processed(logits[n : n + 1], draft[:n]) for n in range(1, len(draft) + 1)]
    return parts + parts[-1:] * (len(logits) - len(parts))


def drawn(path: str, rows: Sequence[Row], logprobs: mx.array) -> mx.array:
    """A token for each line of `normalized`. A draw is keyed by its row and its place.

    A row that we cannot serve gets its own sampler's tokens, or its error.
    """
    width, vocab = len(logprobs) // len(rows), logprobs.shape[-1] * payoff.can_read(logprobs)
    ours = [x if (x := row.settings) and x.top_k < vocab else None for row in rows]
    if is_sampled := any(x and x.temperature for x in ours):
        each = ours if len(rows) == 1 else [x for x in ours for _ in range(width)]
        keys = mx.array([key for row in rows for key in row.keys(width)], mx.uint32)
        ids = host_draw.draw(logprobs, row_settings(tuple(x or _GREEDY for x in each)), keys)
    elif any(ours):
        ids = next(row for row, x in zip(rows, ours, strict=True) if x).sampler(logprobs)
    elif width == 1 and all(row.sampler is rows[0].sampler for row in rows):
        swaps.count(path, samplers.UNKNOWN_SAMPLER)
        theirs: mx.array = rows[0].sampler(logprobs)
        return theirs
    else:
        ids = mx.zeros(len(logprobs), mx.uint32)
    for place, row in enumerate(rows):
        if ours[place] is None:
            swaps.count(path, samplers.UNKNOWN_SAMPLER)
            lines = slice(place * width, place * width + (width if row.may_draft else 1))
            ids[lines] = row.sampler(logprobs[lines])
    if is_sampled:
        swaps.count(path)
    return ids
