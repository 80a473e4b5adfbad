"""Text from tokens, the same whether they arrive one by one, in bursts or all at once.

mlx-lm's streaming detokenizers cannot carry on from a prompt, and hold back all their text for as
long as it ends inside a character.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers.decoders import WordPiece

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_HELD_TOKENS = 16  # enough for four characters, at a byte each
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# WordPiece records no spaces, and its decoder puts one before every word. These are never written.
_CJK = r"[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]"
_WORDPIECE_GAP = re.compile(rf"(?<=[(\[{{]) | (?=[)\]}}:;%])|(?<={_CJK}) (?={_CJK})")


def decode_text(tokenizer: Any, token_ids: Sequence[int], after: Sequence[int] = ()) -> str:
    """The text that `token_ids` add to the tokens `after`, on which a leading space can depend."""
    return _decode(tokenizer, [*after, *token_ids])[len(_decode(tokenizer, list(after))) :]


def token_text(tokenizer: Any, token_ids: Sequence[int]) -> str:
    """The text of tokens as they read in the middle of a sentence."""
    return decode_text(tokenizer, token_ids, after=tokenizer.encode("a", add_special_tokens=False))


class TextStream:
    """Turns tokens into text as they arrive, holding back a character until it is whole."""

    def __init__(self, tokenizer: Any, after: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._settled = list(after)
        self._pending: list[int] = []
        self._shown = 0  # characters of the pending tokens' text

    def add(self, token_ids: Iterable[int]) -> str:
        self._pending += token_ids
        text = self.rest()
        # Only the last character can still change, or turn out to be half of a CRLF.
        if not text or text.endswith((INCOMPLETE, "\r")):
            self._shown += len(text[:-1])
            if text and len(self._pending) > 2 * _HELD_TOKENS:
                self._forget_shown_tokens()
            return text[:-1]
        self._settled, self._pending, self._shown = self._pending, [], 0
        return text

    def rest(self) -> str:
        """The text that is being held back."""
        return decode_text(self._tokenizer, self._pending, self._settled)[self._shown :]

    def _forget_shown_tokens(self) -> None:
        """Keeps a long run of held characters from being decoded again for every token."""
        last = self._pending[-_HELD_TOKENS:]
        # These may start inside a character, which spoils at most three and never the held one.
        if (length := len(_decode(self._tokenizer, last))) > 3:
            self._settled, self._pending, self._shown = [], last, length - 1


def _decode(tokenizer: Any, token_ids: list[int]) -> str:
    def host(run: list[int]) -> str:
        return str(tokenizer.decode(run, clean_up_tokenization_spaces=False))

    # With byte fallback, one bad byte makes the tokenizer blank the whole characters around it.
    names = tokenizer.convert_ids_to_tokens(token_ids)
    matches = [_BYTE_TOKEN.fullmatch(str(name)) for name in names]
    text, start = "", 0
    for are_bytes, group in itertools.groupby(matches, key=bool):
        run = list(group)
        if are_bytes:
            text += bytes(int(match[1], 16) for match in run if match).decode(errors="replace")
        else:
            before = token_ids[max(start - 1, 0) : start]
            text += host(before + token_ids[start : start + len(run)])[len(host(before)) :]
        start += len(run)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    is_wordpiece = backend is not None and isinstance(backend.decoder, WordPiece)
    return _WORDPIECE_GAP.sub("", text) if is_wordpiece else text
