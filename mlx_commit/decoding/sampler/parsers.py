"""A row's own copy of its grammar."""

from collections.abc import Sequence
from typing import NamedTuple

from mlx_commit.decoding.protocols import Grammar


class Parser:
    """Follows a row's tokens. A grammar that fails or raises is a `problem` of that row alone."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar.deep_copy()
        self.mask = b""
        """The tokens that may come next."""
        self.is_complete = False
        self.problem = ""
        self._ahead: _Lookahead | None = None
        self._advance(None)

    def take(self, token: int) -> bool:
        """Advance by `token`, if it may come next."""
        byte, bit = divmod(token, 8)
        if self.is_complete or not (0 <= byte < len(self.mask) and self.mask[byte] >> bit & 1):
            return False
        self._ahead = None
        self._advance(token)
        return True

    def masks_after(self, drafts: Sequence[int]) -> list[bytes]:
        """The mask before each draft and after the last. None is open once the text has ended."""
        # A drafter asks again after each token, so the last answer is usually most of this one.
        if self._ahead is None or self._ahead.drafts != list(drafts[: len(self._ahead.drafts)]):
            self._ahead = _Lookahead(Parser(self._grammar), [], [self.mask])
        parser, seen, masks = self._ahead
        for token in drafts[len(seen) :]:
            goes_on = masks[-1] and parser.take(token) and not parser.is_complete
            masks.append(parser.mask if goes_on else b"")
            seen.append(token)
        return list(masks)

    def _advance(self, token: int | None) -> None:
        grammar = self._grammar
        try:
            is_taken = token is None or grammar.consume_token(token)
            self.mask, self.is_complete = bytes(grammar.compute_bitmask()), grammar.is_stopped()
            cause = grammar.get_error().partition("\n<state>")[0]
        except Exception as error:
            is_taken, cause = False, repr(error)
        if cause or not is_taken or not (self.is_complete or any(self.mask)):
            self.mask, self.is_complete = b"", False
            self.problem = f"the grammar cannot go on: {cause or 'it allows no token'}"


class _Lookahead(NamedTuple):
    parser: Parser
    drafts: list[int]
    masks: list[bytes]
