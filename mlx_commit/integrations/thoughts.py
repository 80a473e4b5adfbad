"""Gemma's thought channel, which mlx-vlm leaves out of an answer."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from mlx_commit.integrations.detokenizer import TextStream

_OPEN, _CLOSE = "<|channel>", "<channel|>"
_CHANNEL = re.compile(f"{re.escape(_OPEN)}.*?{re.escape(_CLOSE)}", re.DOTALL)


def without_thoughts(text: str) -> str:
    """`text` less each closed channel, any stray marker, and then its leading space."""
    answer = _CHANNEL.sub("", text).replace(_OPEN, "").replace(_CLOSE, "")
    return text if answer == text else answer.lstrip()


class AnswerStream(TextStream):
    """A text stream that holds back a channel until it closes, and then drops it."""

    def __init__(self, tokenizer: Any, after: Sequence[int] = ()) -> None:
        self._raw = TextStream(tokenizer, after)
        self._held = ""
        self._has_begun = False

    def add(self, token_ids: Iterable[int]) -> str:
        self._held += self._raw.add(token_ids)
        unclosed = self._held.find(_OPEN, self._held.rfind(_CLOSE) + 1)
        ready = self._held if unclosed < 0 else self._held[:unclosed]
        text = self._cleaned(ready)
        if not self._has_begun and not text.strip():  # a channel may yet take this space along
            return ""
        self._held, self._has_begun = self._held[len(ready) :], True
        return text

    def rest(self) -> str:
        return self._cleaned(self._held + self._raw.rest())

    def _cleaned(self, text: str) -> str:
        # Only the start of the whole answer loses its space.
        return without_thoughts(f".{text}")[1:] if self._has_begun else without_thoughts(text)
