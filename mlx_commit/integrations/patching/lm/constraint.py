"""A grammar as one of mlx-lm's logits processors."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import mlx.core as mx

from mlx_commit.backends.fallback.masks import unpacked
from mlx_commit.decoding.protocols import Grammar
from mlx_commit.decoding.sampler.parsers import Parser, bitmasks


class Constraint:
    """For one request, whose prompt is what the first call shows. A dead end ends the request."""

    def __init__(self, grammar: Grammar, end_ids: Sequence[int]) -> None:
        self._grammar, self._end_ids = grammar, list(end_ids)
        self.parser = Parser(grammar, end_ids)
        self._start: int | None = None
        self._taken: list[int] = []

    def __call__(self, tokens: mx.array, logits: mx.array, guessed: int = 0) -> mx.array:
        """The last `guessed` tokens are a draft, and may yet be taken back."""
        draft, vocab = self.read(tokens, guessed), logits.shape[-1]
        if mask := self.parser.masks_after(draft)[-1]:
            # A bias or a penalty may have ruled out every token that the grammar allows.
            finite = mx.nan_to_num(logits, nan=mx.finfo(logits.dtype).min)
            return mx.where(unpacked(bitmasks([mask], vocab), vocab), finite, -mx.inf)
        ends = mx.full(logits.shape, -mx.inf, logits.dtype)
        ends[..., mx.array(self._end_ids)] = 0
        return ends

    def read(self, tokens: mx.array, guessed: int = 0) -> list[int]:
        """Follow the tokens that are new, up to the draft, and return that."""
        if self._start is None:
            self._start = len(tokens) - guessed
        written: Any = tokens[self._start :].tolist() if self._start < len(tokens) else []
        sure = written[: len(written) - guessed]
        if sure[: len(self._taken)] != self._taken:
            self._rewind(sure)
        for token in sure[len(self._taken) :]:
            self.parser.take(token)
        self._taken = sure
        return list(written[len(sure) :])

    def _rewind(self, sure: list[int]) -> None:
        """mlx-lm's own speculative loop takes tokens back, and never says which are guesses."""
        grammar = self._grammar.deep_copy()
        self._taken = list(takewhile(lambda token: token not in self._end_ids, sure))
        for token in self._taken:
            grammar.consume_token(token)
        self.parser = Parser(grammar, self._end_ids)
