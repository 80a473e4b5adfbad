"""How tokens are drawn, and when a row ends."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import mlx.core as mx

from mlx_commit import TokenStats, token_stats, top_two_margin
from mlx_commit.decoding.protocols import TokenIds

MaxRepeats = int | Literal["auto"] | None

# A loop is a phrase that has come `_LOOP_COPIES` times in a row, over `_LOOP_TOKENS` or more.
_LOOP_COPIES = 4
_LOOP_TOKENS = 64
_LONGEST_PHRASE = 256
# Tables, rules, indentation and rows of numbers repeat for longer in good text.
_LAYOUT = re.compile(r"[\s\d|:.,=_*+#~\-\u2013\u2014\u2500-\u259f]+")
_LAYOUT_TOKENS = 256


@dataclass(frozen=True)
class Sampling:
    """The arguments of `token_stats`. The default is greedy, with nothing filtered.

    The repetition penalty covers the last `repetition_window` tokens, the prompt's included.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    softcap: float | None = None
    suppress_ids: TokenIds = ()
    repetition_penalty: float | None = None
    repetition_window: int = 10
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.repetition_window < 1:
            raise ValueError(f"repetition_window must be at least 1, not {self.repetition_window}")

    def pick_seed(self) -> int:
        """The seed, if one was given. Greedy decoding is repeatable without one."""
        if self.seed is not None:
            return self.seed
        return random.getrandbits(64) if self.temperature else 0

    def stats(
        self, logits: mx.array, contexts: Sequence[TokenIds], generators: Sequence[random.Random]
    ) -> TokenStats:
        """`token_stats`, given the tokens before each batch row and its source of randomness."""
        keys = None
        if self.temperature:
            words = [[source.getrandbits(32), source.getrandbits(32)] for source in generators]
            keys = mx.array(words, mx.uint32)
        return token_stats(logits, key=keys, **self._keywords(contexts))

    def margin(self, logits: mx.array, contexts: Sequence[TokenIds]) -> mx.array:
        """`top_two_margin` of the distribution that `stats` describes."""
        return top_two_margin(logits, **self._keywords(contexts))

    def _keywords(self, contexts: Sequence[TokenIds]) -> dict[str, Any]:
        keywords: dict[str, Any] = {
            "temperature": self.temperature,
            "softcap": self.softcap,
            "suppress_ids": self.suppress_ids or None,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
        }
        if self.repetition_penalty is not None:
            windows = [context[-self.repetition_window :] for context in contexts]
            longest = max(1, *map(len, windows))
            padded = [[*window, *[-1] * (longest - len(window))] for window in windows]
            keywords["repetition_penalty"] = self.repetition_penalty
            keywords["recent_ids"] = mx.array(padded, mx.int32)
        return keywords


GREEDY = Sampling()


@dataclass(frozen=True)
class Stopping:
    """A row ends with a stop id, at `max_tokens`, or when the loop guard trips.

    By default the guard trips when a token would carry on a phrase, of 1 to 256 tokens, that has
    come four times in a row and fills the last 64 tokens. Given `token_text`, it allows 256
    tokens to a phrase that is only layout, such as a table's empty cells or a rule.

    With a number for `max_repeats`, it trips only when a token would follow that many generated
    copies of itself. `None` turns it off. It never trips on `repeatable_ids` alone, such as the
    zeros of a large number.
    """

    max_tokens: int = 256
    stop_token_ids: TokenIds = ()
    max_repeats: MaxRepeats = "auto"
    repeatable_ids: frozenset[int] = frozenset()
    token_text: Callable[[Sequence[int]], str] | None = field(
        default=None, compare=False, repr=False
    )

    def __post_init__(self) -> None:
        if self.max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, not {self.max_tokens}")
        limit = self.max_repeats
        if limit is not None and limit != "auto" and (isinstance(limit, str) or limit < 1):
            raise ValueError(f'max_repeats must be at least 1, "auto" or None, not {limit!r}')

    def is_loop(self, generated: Sequence[int], token: int) -> bool:
        if self.max_repeats is None:
            return False
        if self.max_repeats == "auto":
            return self._continues_phrase(generated, token)
        if token in self.repeatable_ids:
            return False
        return generated[-self.max_repeats :].count(token) == self.max_repeats

    def _continues_phrase(self, generated: Sequence[int], token: int) -> bool:
        for period in range(1, min(_LONGEST_PHRASE, len(generated) // _LOOP_COPIES) + 1):
            span = max(_LOOP_TOKENS, _LOOP_COPIES * period)
            if generated[-period] != token or not _repeats(generated, period, span):
                continue
            if self.repeatable_ids.issuperset(generated[-period:]):
                return False
            if self._is_layout(generated[-span:]):
                return _repeats(generated, period, max(span, _LAYOUT_TOKENS))
            return True
        return False

    def _is_layout(self, token_ids: Sequence[int]) -> bool:
        if self.token_text is None:
            return False
        # Either end may fall inside a character.
        text = self.token_text(token_ids).strip("\N{REPLACEMENT CHARACTER}")
        return _LAYOUT.fullmatch(text) is not None


def _repeats(token_ids: Sequence[int], period: int, span: int) -> bool:
    """Whether the last `span` tokens are one phrase of `period` tokens, over and over."""
    return len(token_ids) >= span and token_ids[-span:-period] == token_ids[period - span :]
