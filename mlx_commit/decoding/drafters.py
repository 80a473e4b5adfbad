"""Drafts that cost no model: guess that the text repeats itself, give or take an edit."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from mlx_commit.decoding.protocols import TokenIds
from mlx_commit.decoding.views import TokenView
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
    good matches the latest wins. A draft has at most `max_tokens` tokens.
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
