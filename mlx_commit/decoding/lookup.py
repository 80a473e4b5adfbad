"""Drafts that cost no model: guess that the text repeats itself, give or take an edit."""

import contextlib
from dataclasses import dataclass

from mlx_commit.decoding.protocols import TokenIds

# A match's score gains 1 with each token that agrees, and keeps this share of what it had.
_KEPT_AFTER_AGREEMENT = 0.9
_KEPT_AFTER_EDIT = 0.4
_LOWEST_SCORE = 0.2
# These two bound the work in Python, however long the text is.
_RECENT_TOKENS = 12
_COPIES_PER_TOKEN = 32


@dataclass(frozen=True)
class PromptLookup:
    """Find the earlier passage most like the text's last tokens, and guess what followed it.

    A match survives a replaced or inserted token, so the guesses resume after an edit. Of equally
    good matches the latest wins. A draft has at most `max_tokens` tokens.
    """

    max_tokens: int = 24

    def __post_init__(self) -> None:
        if self.max_tokens < 1:
            raise ValueError(f"a draft's max_tokens must be at least 1, not {self.max_tokens}")

    def __call__(self, token_ids: TokenIds, /) -> TokenIds:
        matches = _matches(token_ids)
        score, end = max(((score, end) for end, score in matches.items()), default=(0.0, 0))
        # A rejected guess still costs a position in the pass, so a weak match earns a short draft.
        return token_ids[end : end + min(self.max_tokens, int(2 * score**2))]


def _matches(token_ids: TokenIds) -> dict[int, float]:
    """Align the last tokens with earlier ones, and score each position at which a match ends."""
    backwards = token_ids[::-1]
    scores: dict[int, float] = {}
    for age in reversed(range(min(_RECENT_TOKENS, len(token_ids)))):
        extended = {len(token_ids) - copy: 1.0 for copy in _older_copies(backwards, age)}
        for end, score in scores.items():
            if token_ids[end] == backwards[age]:
                moves = {end + 1: 1 + _KEPT_AFTER_AGREEMENT * score}
            else:  # the token either replaced the one at `end` or was inserted before it
                moves = dict.fromkeys((end + 1, end), _KEPT_AFTER_EDIT * score)
            for new_end, new_score in moves.items():
                if new_score > extended.get(new_end, _LOWEST_SCORE):
                    extended[new_end] = new_score
        scores = extended
    return scores


def _older_copies(backwards: TokenIds, age: int) -> list[int]:
    """The next few places in the reversed text that hold the same token as `age`."""
    places = [age]
    with contextlib.suppress(ValueError):
        while len(places) <= _COPIES_PER_TOKEN:
            places.append(backwards.index(backwards[age], places[-1] + 1))
    return places[1:]
