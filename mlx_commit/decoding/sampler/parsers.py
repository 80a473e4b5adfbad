"""A row's own copy of its grammar."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_commit.decoding.protocols import Grammar

_WORD_BYTES = 4
_LARGEST_VOCAB = 1 << 22  # A stop id past this is no model's token, and gets no bit.


class Parser:
    """Follows a row's tokens. A grammar that fails or raises is a `problem` of that row alone.

    The row's `stop_ids` may come just where the grammar may end.
    """

    def __init__(self, grammar: Grammar, stop_ids: Sequence[int] = ()) -> None:
        self.mask = b""
        """The tokens that may come next."""
        self.is_complete = False
        self.problem = ""
        self._stop_ids = [token for token in stop_ids if 0 <= token < _LARGEST_VOCAB]
        self._ahead: _Lookahead | None = None
        try:
            self._grammar = grammar.deep_copy()
        except Exception as error:
            self._fail(repr(error))
        else:
            self._advance(None)

    def take(self, token: int) -> bool:
        """Advance by `token`, if it may come next."""
        if self.is_complete or not allows(self.mask, token):
            return False
        ahead, self._ahead = self._ahead, None
        if token in self._stop_ids:
            self.mask, self.is_complete = self._with_stops(b"", True), True
        else:
            self._advance(token)
        if ahead and ahead.drafts[:1] == [token]:  # Or a forced run would be read at each token.
            self._ahead = _Lookahead(ahead.parser, ahead.drafts[1:], [self.mask, *ahead.masks[2:]])
        return True

    def masks_after(self, drafts: Sequence[int]) -> list[bytes]:
        """The mask before each draft and after the last. None is open once the text has ended."""
        # A drafter asks again after each token, so the last answer is usually most of this one.
        ahead = self._ahead
        if drafts and (ahead is None or any(map(int.__ne__, ahead.drafts, drafts))):
            ahead = self._ahead = _Lookahead(Parser(self._grammar, self._stop_ids), [], [self.mask])
            if ahead.parser.problem and not self.problem:
                self.mask, self.problem = b"", ahead.parser.problem
        if ahead is None or self.problem or self.is_complete:
            return [self.mask, *[b""] * len(drafts)]
        parser, seen, masks = ahead
        for token in drafts[len(seen) :]:
            goes_on = masks[-1] and parser.take(token) and not parser.is_complete
            masks.append(parser.mask if goes_on else b"")
            seen.append(token)
        return masks[: len(drafts) + 1]

    def forced(self, most: int, after: Sequence[int] = ()) -> list[int]:
        """The tokens that must follow `after`, since each is the only one allowed."""
        token_ids = list(after)
        while len(token_ids) < len(after) + most:
            mask = self.masks_after(token_ids)[-1].rstrip(b"\0")
            if len(mask.lstrip(b"\0")) != 1 or mask[-1].bit_count() != 1:
                break
            token_ids.append(8 * len(mask) - 9 + mask[-1].bit_length())
        return token_ids[len(after) :]

    def allowed_length(self, drafts: Sequence[int]) -> int:
        """How many of the drafts may come, one after another."""
        pairs = zip(self.masks_after(drafts), drafts, strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: allows(*pair), pairs))

    def _advance(self, token: int | None) -> None:
        grammar = self._grammar
        try:
            is_taken = token is None or grammar.consume_token(token)
            own, self.is_complete = bytes(grammar.compute_bitmask()), bool(grammar.is_stopped())
            self.mask = self._with_stops(own, self._may_end(own)) if self._stop_ids else own
            cause = grammar.get_error().partition("\n<state>")[0]
        except Exception as error:
            return self._fail(repr(error))
        if cause or not is_taken:
            self._fail(cause or f"it refused token {token}")
        elif not (self.is_complete or self.mask.strip(b"\0")):
            self._fail(
                "it needs a token that is a stop token" if any(own) else "it allows no token"
            )

    def _may_end(self, mask: bytes) -> bool:
        if self.is_complete:
            return True
        if is_accepting := getattr(self._grammar, "is_accepting", None):
            return bool(is_accepting())
        return any(allows(mask, token) for token in self._stop_ids)

    def _with_stops(self, mask: bytes, are_allowed: bool) -> bytes:
        bits = bytearray(mask.ljust(max(self._stop_ids) // 8 + 1, b"\0"))
        for byte, bit in (divmod(token, 8) for token in self._stop_ids):
            bits[byte] = bits[byte] & ~(1 << bit) | are_allowed << bit
        return bytes(bits)

    def _fail(self, cause: str) -> None:
        self.mask, self.is_complete = b"", False
        self.problem = f"the grammar cannot go on: {cause}"


class _Lookahead(NamedTuple):
    parser: Parser
    drafts: list[int]
    masks: list[bytes]


def allows(mask: bytes, token: int) -> bool:
    byte, bit = divmod(token, 8)
    return 0 <= byte < len(mask) and bool(mask[byte] >> bit & 1)


def bitmasks(masks: Sequence[bytes | None], vocab: int) -> mx.array:
    """`[len(masks), words]`, as the ops take them. None allows every token."""
    size = -(-vocab // (8 * _WORD_BYTES)) * _WORD_BYTES
    everything = b"\xff" * size
    flat = b"".join(everything if x is None else x[:size].ljust(size, b"\0") for x in masks)
    words: Any = memoryview(flat).cast("I", (len(masks), size // _WORD_BYTES))
    return mx.array(words)
