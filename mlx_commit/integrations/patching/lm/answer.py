"""A grammar that holds for a model's answer, and not for its thoughts or its calls of tools."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

from mlx_commit.decoding.protocols import Grammar
from mlx_commit.decoding.sampler.parsers import allows

# Two of the states of mlx-lm's `TextStateMachine`, which sorts the text for the client.
_CONTENT, _TOOL = "normal", "tool"
_MOST_LINE_BREAKS = 2  # Models put a blank line after a thought, and could write them for ever.
_TAIL = 16  # More tokens than the end of a thought and its line breaks take.


def answer_grammar(
    grammar: Grammar, tokenizer: Any, prompt: Sequence[int], state: str, has_tools: bool
) -> Grammar:
    """``state`` is the one in which the host will start to read the text."""
    may_think = tokenizer.has_thinking and state == _CONTENT
    if may_think and tokenizer.decode(prompt[-_TAIL:]).rstrip().endswith(tokenizer.think_end):
        may_think = False  # That is how a template turns thinking off.
    may_call = has_tools and tokenizer.has_tool_calling
    if state == _CONTENT and not (may_think or may_call):
        return grammar
    return _Answer(grammar, tokenizer, state, may_think, may_call)


class _Answer:
    """Text is free wherever the host does not take it for content.

    Content starts with the answer, or with one of the markers that the host takes out of it.
    """

    def __init__(
        self, grammar: Any, tokenizer: Any, state: str, may_think: bool, may_call: bool
    ) -> None:
        from mlx_lm.generate import make_text_state_machine

        self._grammar, self._tokenizer, self._may_call = grammar, tokenizer, may_call
        self._first = bytes(grammar.compute_bitmask())
        self._machine = make_text_state_machine(tokenizer)
        self._reading, self._state = self._machine.make_state(state), state
        markers = [*tokenizer.structural_markers, *[tokenizer.tool_call_start] * may_call]
        self._markers = [_tokens_of(tokenizer, text) for text in markers]
        self._thought = [tuple(tokenizer.think_start_tokens)] if may_think else []
        self._line_breaks = [x for text in ("\n", "\n\n") if (x := _tokens_of(tokenizer, text)[:1])]
        self._breaks_left = 0
        self._unfinished: list[tuple[int, ...]] = []  # What is left of a marker under way.
        self._has_called = self._is_answering = False

    def deep_copy(self) -> Self:
        other = copy.copy(self)  # Nothing else is changed in place.
        other._grammar = self._grammar.deep_copy()
        return other

    def compute_bitmask(self) -> bytes:
        if self._is_answering:
            return bytes(self._grammar.compute_bitmask())
        if self._state != _CONTENT:
            return b"\xff" * len(self._first)
        answers = bytes(len(self._first)) if self._unfinished else self._first
        return _with(answers, (tokens[0] for tokens in self._openings()))

    def consume_token(self, token: int, /) -> bool:
        if self._state == _CONTENT and not self._unfinished and allows(self._first, token):
            self._is_answering = True
        if self._is_answering:
            return bool(self._grammar.consume_token(token))
        if self._state == _CONTENT:
            self._unfinished = [x[1:] for x in self._openings() if x[0] == token and x[1:]]
            self._breaks_left -= (token,) in self._line_breaks
        text = self._tokenizer.decode([token])
        self._reading, _, self._state = self._machine.step(self._reading, text)
        if self._state != _CONTENT:
            self._thought, self._unfinished, self._breaks_left = [], [], _MOST_LINE_BREAKS
            self._has_called |= self._state == _TOOL and self._may_call
        return True

    def is_accepting(self) -> bool:
        if self._is_answering:
            return bool(self._grammar.is_accepting())
        return self._has_called and not self._unfinished

    def is_stopped(self) -> bool:
        return self._is_answering and bool(self._grammar.is_stopped())

    def get_error(self) -> str:
        return str(self._grammar.get_error())

    def _openings(self) -> list[tuple[int, ...]]:
        breaks = self._line_breaks if self._breaks_left > 0 else []
        return self._unfinished or [*self._thought, *self._markers, *breaks]


def _tokens_of(tokenizer: Any, text: str) -> tuple[int, ...]:
    """Without the space that SentencePiece may put first."""
    tokens = tuple(tokenizer.encode(text, add_special_tokens=False))
    return tokens[1:] if tokens[1:] and not tokenizer.decode(tokens[:1]).strip(" ") else tokens


def _with(mask: bytes, tokens: Iterable[int]) -> bytes:
    bits = bytearray(mask)
    for byte, bit in (divmod(token, 8) for token in tokens):
        bits[byte] |= 1 << bit
    return bytes(bits)
