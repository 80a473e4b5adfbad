"""The loop guard, which ends a row that keeps repeating itself. `Stopping` says when."""

import re
import struct
from collections.abc import Sequence

from mlx_commit.decoding.protocols import TokenIds
from mlx_commit.decoding.settings import Stopping

# A loop is a phrase that has come `_LOOP_COPIES` times in a row, over `_LOOP_TOKENS` or more.
_LOOP_COPIES = 4
_LOOP_TOKENS = 64
_LONGEST_PHRASE = 256
# So at least this many tokens before the one that trips the guard repeat earlier ones.
_REPEATED_TOKENS = _LOOP_TOKENS - _LOOP_TOKENS // _LOOP_COPIES
# Tables, rules, indentation and rows of numbers repeat for longer in good text.
_LAYOUT = re.compile(r"[\s\d|:.,=_*+#~\-\u2013\u2014\u2500-\u259f]+")
_LAYOUT_TOKENS = 256


def tokens_before_loop(stopping: Stopping, generated: Sequence[int], token_ids: TokenIds) -> int:
    """How many of `token_ids` may follow `generated` before the guard trips."""
    limit = stopping.max_repeats
    if limit is None or (limit == "auto" and not _has_echo(generated, token_ids)):
        return len(token_ids)
    reach = _LOOP_COPIES * _LONGEST_PHRASE if limit == "auto" else limit
    recent = list(generated[-reach:])
    for count, token in enumerate(token_ids):
        if is_loop(stopping, recent, token):
            return count
        recent.append(token)
    return len(token_ids)


def is_loop(stopping: Stopping, generated: Sequence[int], token: int) -> bool:
    if stopping.max_repeats is None:
        return False
    if stopping.max_repeats == "auto":
        return _continues_phrase(stopping, generated, token)
    if token in stopping.repeatable_ids:
        return False
    return generated[-stopping.max_repeats :].count(token) == stopping.max_repeats


def _continues_phrase(stopping: Stopping, generated: Sequence[int], token: int) -> bool:
    for period in range(1, min(_LONGEST_PHRASE, len(generated) // _LOOP_COPIES) + 1):
        span = max(_LOOP_TOKENS, _LOOP_COPIES * period)
        if generated[-period] != token or not _repeats(generated, period, span):
            continue
        if stopping.repeatable_ids.issuperset(generated[-period:]):
            return False
        if stopping.token_text and _is_layout(stopping.token_text(generated[-span:])):
            return _repeats(generated, period, max(span, _LAYOUT_TOKENS))
        return True
    return False


def _is_layout(text: str) -> bool:
    # Either end may fall inside a character.
    return _LAYOUT.fullmatch(text.strip("\N{REPLACEMENT CHARACTER}")) is not None


def _repeats(token_ids: Sequence[int], period: int, span: int) -> bool:
    """Whether the last `span` tokens are one phrase of `period` tokens, over and over."""
    return len(token_ids) >= span and token_ids[-span:-period] == token_ids[period - span :]


def _has_echo(generated: Sequence[int], token_ids: TokenIds) -> bool:
    """Whether a stretch in or just before `token_ids` came a short while earlier too.

    Any `_REPEATED_TOKENS` in a row hold a whole stretch, so a loop cannot hide between two.
    """
    before = generated[-_LONGEST_PHRASE - _REPEATED_TOKENS :]
    # The search runs on bytes, four to a token.
    text = struct.pack(f"{len(before) + len(token_ids)}i", *before, *token_ids)
    stretch, reach = 4 * _REPEATED_TOKENS // 2, 4 * _LONGEST_PHRASE
    first = 4 * max(len(before) - _REPEATED_TOKENS, 1)
    return any(
        text.find(text[at : at + stretch], max(at - reach, 0), at + stretch - 4) >= 0
        for at in range(first, len(text) - stretch + 1, stretch)
    )
