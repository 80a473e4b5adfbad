"""Where drafts come from: the text's own earlier passages, or a smaller model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import mlx.core as mx

from mlx_commit.decoding.checks import check_logits, require_function
from mlx_commit.decoding.protocols import CausalModel, TokenIds, rewind
from mlx_commit.decoding.sampler.passes import PassSampler
from mlx_commit.decoding.views import TokenView, as_read_by
from mlx_commit.ops.arguments import integer

# A match's score gains 1 with each token that agrees, and keeps this share of what it had.
_KEPT_AFTER_AGREEMENT = 0.9
_KEPT_AFTER_EDIT = 0.4
_LOWEST_SCORE = 0.2
# These two bound the work in Python, however long the text is.
_RECENT_TOKENS = 12
_COPIES_PER_TOKEN = 32
# After a draft that held, rival matches are sought for only this many of its last tokens.
_RIVAL_TOKENS = 3


@dataclass(frozen=True)
class PromptLookup:
    """Find the earlier passage most like the text's last tokens, and guess what followed it.

    A match survives a replaced or inserted token, so the guesses resume after an edit. Of equally
    good matches the latest wins. A draft has 2 tokens after a match of one, and up to `max_tokens`
    after a long match.
    """

    max_tokens: int = 24
    reads_views: ClassVar[bool] = True

    def __post_init__(self) -> None:
        integer("PromptLookup", "max_tokens", self.max_tokens, 1)

    def __call__(self, token_ids: Sequence[int], /) -> TokenIds:
        # Within a decode the text only grows, so only its new tokens need reading.
        notes = token_ids.notes if isinstance(token_ids, TokenView) else {}
        if _Matches not in notes:
            notes[_Matches] = _Matches()
        matches = notes[_Matches]
        matches.read(token_ids[len(matches.text) :])
        score, end = matches.best()
        # A rejected guess still costs a position in the pass, so a weak match earns a short draft.
        return tuple(matches.text[end : end + min(self.max_tokens, int(2 * score**2))])


class _Matches:
    """Aligns a text's last tokens with earlier ones, and scores each place where a match ends."""

    def __init__(self) -> None:
        self.text: list[int] = []
        self.scores: dict[int, float] = {}
        self._ends: dict[int, list[int]] = defaultdict(list)  # the place after each copy of a token

    def best(self) -> tuple[float, int]:
        return max(zip(self.scores.values(), self.scores, strict=True), default=(0, 0))

    def read(self, token_ids: Sequence[int]) -> None:
        first_aligned = len(token_ids) - _RECENT_TOKENS
        (score, end), held = self.best(), list(token_ids[:-_RIVAL_TOKENS])
        if held and self.text[end : end + len(held)] == held:
            for _ in held:
                score = 1 + _KEPT_AFTER_AGREEMENT * score
            self.scores, first_aligned = {end + len(held): score}, len(held)
        elif first_aligned > 0:
            self.scores = {}
        for place, token in enumerate(token_ids):
            self.text.append(token)
            if place >= first_aligned:
                self._align(token)
            self._ends[token].append(len(self.text))

    def _align(self, token: int) -> None:
        text = self.text
        extended = dict.fromkeys(self._ends[token][-_COPIES_PER_TOKEN:], 1.0)
        for end, score in self.scores.items():
            if text[end] == token:
                score = 1 + _KEPT_AFTER_AGREEMENT * score
            elif (score := _KEPT_AFTER_EDIT * score) <= _LOWEST_SCORE:
                continue
            elif score > extended.get(end, 0):  # the token was inserted before the one at `end`
                extended[end] = score
            if score > extended.get(end + 1, 0):  # it agrees with that one, or replaces it
                extended[end + 1] = score
        self.scores = extended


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
