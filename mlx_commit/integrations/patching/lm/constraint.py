"""A grammar as one of mlx-lm's logits processors."""

import logging
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_commit.backends.fallback.masks import unpacked
from mlx_commit.decoding.protocols import Grammar
from mlx_commit.decoding.sampler.parsers import Parser, bitmasks

_log = logging.getLogger(__name__)


class Constraint:
    """For one request, whose prompt is what the first call shows. A dead end ends the request."""

    def __init__(self, grammar: Grammar, end_ids: Sequence[int]) -> None:
        self.parser, self._end_ids = Parser(grammar, end_ids), list(end_ids)
        self._seen: int | None = None

    def __call__(self, tokens: mx.array, logits: mx.array, guessed: int = 0) -> mx.array:
        """The last `guessed` tokens are a draft, and may yet be taken back."""
        mask, vocab = self.parser.masks_after(self.read(tokens, guessed))[-1], logits.shape[-1]
        if mask:
            return mx.where(unpacked(bitmasks([mask], vocab), vocab), logits, -mx.inf)
        if self.parser.problem and not guessed:
            _log.warning("a request ends early, since its grammar cannot go on")
        ends = mx.full(logits.shape, -mx.inf, logits.dtype)
        ends[..., mx.array(self._end_ids)] = 0
        return ends

    def read(self, tokens: mx.array, guessed: int = 0) -> list[int]:
        """Follow the tokens that are new, up to the draft, and return that."""
        end = len(tokens) - guessed
        start, self._seen = end if self._seen is None else self._seen, end
        new: Any = tokens[start:].tolist() if start < len(tokens) else []
        for token in new[: end - start]:
            self.parser.take(token)
        return list(new[end - start :])
