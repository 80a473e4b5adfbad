"""A tokenizer's tokens as a grammar sees them, which is as the text that they decode to."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import llguidance.hf
from llguidance import LLTokenizer, TokenizerWrapper
from transformers import PreTrainedTokenizerFast

from mlx_commit.decoding import TokenIds
from mlx_commit.integrations.detokenizer import INCOMPLETE, token_text

# No UTF-8 text has this byte. llguidance keeps a token that starts with it out of all text.
_CONTROL = b"\xff"
_MOST_KEPT = 4  # for a tokenizer, since each request may name end tokens of its own


class Vocabulary(NamedTuple):
    tokens: LLTokenizer
    dropped_space: TokenIds
    """The tokens of one space, if decoding drops one from the start of a text."""


_built: WeakKeyDictionary[Any, dict[TokenIds, Vocabulary]] = WeakKeyDictionary()


def vocabulary_of(tokenizer: Any, end_ids: Iterable[int]) -> Vocabulary:
    """Built once for a tokenizer of transformers or mlx-lm, and freed with it."""
    ends = tuple(sorted(set(end_ids)))
    if not hasattr(tokenizer, "backend_tokenizer") or not ends:
        raise ValueError("a grammar needs a model with a tokenizer.json and an end token")
    built = _built.setdefault(tokenizer, {})
    if ends not in built:
        for stale in list(built)[: 1 - _MOST_KEPT]:
            built.pop(stale, None)
        try:
            spelling = _Spelling(tokenizer, ends)
        except ValueError as error:
            raise ValueError(
                f"a grammar cannot be used with this model's tokenizer: {error}"
            ) from None
        drops_space = tokenizer.backend_tokenizer.decode(spelling(b" a")) == "a"
        built[ends] = Vocabulary(
            LLTokenizer(TokenizerWrapper(spelling), eos_token=list(ends)),
            tuple(spelling(b" ")) if drops_space else (),
        )
    return built[ends]


class _Spelling:
    """Each token's bytes, and the tokens for a stretch of text that a grammar dictates.

    Left to itself, llguidance takes any added token like `<think>` for a control token. It also
    insists on the tokenizer's own encoding of such a stretch, even where that spells another text.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any, end_ids: TokenIds) -> None:
        backend = tokenizer.backend_tokenizer
        self._encoder = encoder = llguidance.hf.from_tokenizer(
            PreTrainedTokenizerFast(tokenizer_object=backend), eos_token=list(end_ids), slices=[]
        )
        self.eos_token_id = end_ids[0]
        self.tokens = [_bytes_of(encoder, token) for token in range(encoder.vocab_size)]
        for token, added in backend.get_added_tokens_decoder().items():
            is_misread = not added.special and self.tokens[token].startswith(_CONTROL)
            if is_misread and INCOMPLETE not in (text := token_text(tokenizer, [token])):
                self.tokens[token] = text.encode()
        for token in end_ids:
            self.tokens[token] = _CONTROL + self.tokens[token].removeprefix(_CONTROL)
        self._ids = {text: token for token, text in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        token_ids = self._encoder.tokenize_bytes(text)
        if b"".join([self.tokens[token] for token in token_ids]) == text:
            return token_ids
        # It holds a control token, or has been normalized. Take the longest tokens that fit.
        token_ids = []
        while size := self._longest_match(text):
            token_ids.append(self._ids[text[:size]])
            text = text[size:]
        return token_ids

    def _longest_match(self, text: bytes) -> int:
        sizes = range(min(len(text), self._longest), 0, -1)
        return next((size for size in sizes if text[:size] in self._ids), 0)


def _bytes_of(encoder: LLTokenizer, token: int) -> bytes:
    text = encoder.decode_bytes([token])
    is_unread = text == b"<[%d]>" % token
    return _CONTROL + text if is_unread or encoder.is_special_token(token) else text
