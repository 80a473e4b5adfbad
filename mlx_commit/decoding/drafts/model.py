"""Drafts from a smaller model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_commit.decoding.checks import check_logits, require_function
from mlx_commit.decoding.protocols import CausalModel, TokenIds, rewind
from mlx_commit.decoding.sampler.passes import PassSampler
from mlx_commit.decoding.views import TokenView, as_read_by
from mlx_commit.ops.arguments import integer


@dataclass(frozen=True)
class ModelDrafter:
    """Drafts of `max_tokens` tokens from a smaller model, in which each id means the same.

    They stop where the text would pass the drafter's `context_length`.
    """

    model: CausalModel
    max_tokens: int = 3
    context_length: int | None = None

    def __post_init__(self) -> None:
        require_function("a ModelDrafter's model", self.model)
        integer("ModelDrafter", "max_tokens", self.max_tokens, 1)
        if self.context_length is not None:
            integer("ModelDrafter", "context_length", self.context_length, 1)


class Drafting:
    """A `ModelDrafter` at work on one row. Its drafts stay on the device."""

    def __init__(self, drafter: ModelDrafter, prompt: TokenIds) -> None:
        self._model, self._max_tokens = drafter.model, drafter.max_tokens
        self._vocab: int | None = getattr(drafter.model, "vocab_size", None)
        self._prompt, self._generated = self._readable(prompt), list[int]()
        self._notes: dict[Any, Any] = {}
        self._seen = 0  # the length of the drafter's last input

    def __call__(
        self, sampler: PassSampler, generated: list[int], room: int, target_vocab: int
    ) -> tuple[mx.array, mx.array]:
        """Up to `room` drafts `[1, n]`, of tokens that the target has, and their logits."""
        if self._vocab is None and generated:  # Any of these may be a token that it lacks.
            self._logits(())
        self._generated += self._readable(generated[len(self._generated) :])
        drafts, logits = None, []
        for _ in range(min(room, self._max_tokens)):
            logits.append(
                self._logits(() if drafts is None else as_input(drafts))[:, :target_vocab]
            )
            drawn = sampler.draft(logits[-1], drafts)[:, None]
            drafts = drawn if drafts is None else mx.concatenate([drafts, drawn], axis=1)
            mx.async_eval(drafts)
        assert drafts is not None
        return drafts, mx.stack(logits, axis=1)

    def rewind(self, length: int) -> None:
        """Only the first `length` tokens of the round's text stay."""
        self._seen = min(self._seen, length)
        rewind(self._model, self._seen)

    def _logits(self, tail: TokenIds | mx.array) -> mx.array:
        count = len(self._generated)
        view = TokenView(self._prompt, self._generated, count, tail, self._notes, len(tail))
        # After a draft that was kept whole, two tokens are new to the drafter.
        count = max(len(view) - self._seen, 1) if self._seen else 1
        logits = self._model(as_read_by(self._model, view), count)
        check_logits(logits, count, who="drafter")
        self._seen, self._vocab = len(view), logits.shape[-1]
        return logits[-1:]

    def _readable(self, token_ids: Sequence[int]) -> TokenIds:
        """Any token may stand in for one that the drafter lacks: its drafts are only worse."""
        return tuple(x if self._vocab is None or x < self._vocab else 0 for x in token_ids)


def as_input(drafts: mx.array) -> mx.array:
    """A row's drafts for a model to read. After a -1, for no draft, its logits are ignored."""
    return mx.maximum(drafts[0], 0)
