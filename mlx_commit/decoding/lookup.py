"""Drafts that cost no model: guess that the text repeats itself."""

from dataclasses import dataclass

from mlx_commit.decoding.protocols import TokenIds

# A rejected guess still costs a position in the pass, so a weak match earns a short draft.
_GUESSES_PER_MATCHED_TOKEN = 3


@dataclass(frozen=True)
class PromptLookup:
    """Find the longest earlier copy of the text's last tokens, and guess what followed it.

    Of equally long copies the latest wins. A draft has at most `max_tokens` tokens.
    """

    max_tokens: int = 12

    def __post_init__(self) -> None:
        if self.max_tokens < 1:
            raise ValueError(f"a draft's max_tokens must be at least 1, not {self.max_tokens}")

    def __call__(self, token_ids: TokenIds, /) -> TokenIds:
        best_length = best_end = 0
        for end in range(len(token_ids) - 1, 0, -1):
            length, longest = 0, min(end, self.max_tokens)
            while length < longest and token_ids[end - 1 - length] == token_ids[-1 - length]:
                length += 1
            if length > best_length:
                best_length, best_end = length, end
        size = min(self.max_tokens, _GUESSES_PER_MATCHED_TOKEN * best_length)
        return token_ids[best_end : best_end + size]
