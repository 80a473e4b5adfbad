"""How tokens are drawn, and when a row ends."""

import random
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import mlx.core as mx

from mlx_commit import TokenStats
from mlx_commit.decoding.checks import checked_ids, require_function
from mlx_commit.decoding.protocols import TokenIds
from mlx_commit.decoding.sampler import Sampler
from mlx_commit.ops.arguments import integer, number

MaxRepeats = int | Literal["auto"] | None

# A loop is a phrase that has come `_LOOP_COPIES` times in a row, over `_LOOP_TOKENS` or more.
_LOOP_COPIES = 4
_LOOP_TOKENS = 64
_LONGEST_PHRASE = 256
# So at least this many tokens before the one that trips the guard repeat earlier ones.
_REPEATED_TOKENS = _LOOP_TOKENS - _LOOP_TOKENS // _LOOP_COPIES
# Tables, rules, indentation and rows of numbers repeat for longer in good text.
_LAYOUT = re.compile(r"[\s\d|:.,=_*+#~\-\u2013\u2014\u2500-\u259f]+")
_LAYOUT_TOKENS = 256


@dataclass(frozen=True)
class Sampling:
    """The arguments of `token_stats`. The default is greedy, with nothing filtered.

    The repetition penalty covers the last `repetition_window` tokens, the prompt's included.

    A token is drawn from what `top_k`, `top_p` and `min_p` leave. Its confidence, which budgets
    and rules judge, is that before those filters, at `score_temperature`. By default that is the
    temperature of the draw, or 1 when greedy.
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
    score_temperature: float | None = None

    def __post_init__(self) -> None:
        def normalize(name: str, check: Any, *limits: float, **options: bool) -> None:
            value = check("Sampling", name, getattr(self, name), *limits, **options)
            object.__setattr__(self, name, value)

        normalize("temperature", number, 0)
        normalize("repetition_window", integer, 1)
        for name in ("softcap", "repetition_penalty", "score_temperature"):
            if getattr(self, name) is not None:
                normalize(name, number, 0, above=True)
        if self.top_k is not None:
            normalize("top_k", integer, 0)
        if self.top_p is not None:
            normalize("top_p", number, 0, 1, above=True)
        if self.min_p is not None:
            normalize("min_p", number, 0, 1)
        if not isinstance(self.seed, Integral | None):
            raise ValueError(f"seed must be an integer or None, not {self.seed!r}")
        suppressed = () if self.suppress_ids is None else self.suppress_ids
        object.__setattr__(self, "suppress_ids", checked_ids("suppress_ids", suppressed))

    @property
    def scored_at(self) -> float:
        """The temperature at which confidence is judged."""
        return self.score_temperature or self.temperature or 1.0

    def pick_seed(self) -> int:
        """The seed, if one was given. Greedy decoding is repeatable without one."""
        if self.seed is not None:
            return self.seed
        return random.getrandbits(64) if self.temperature else 0

    def stats(
        self, logits: mx.array, contexts: Sequence[TokenIds], generators: Sequence[random.Random]
    ) -> TokenStats:
        """`token_stats`, given the tokens before each batch row and its source of randomness."""
        return Sampler([self] * len(contexts), contexts).stats(logits, generators)

    def margin(self, logits: mx.array, contexts: Sequence[TokenIds]) -> mx.array:
        """`top_two_margin` of the distribution that `stats` describes."""
        return Sampler([self] * len(contexts), contexts).margin(logits)


GREEDY = Sampling()


@dataclass(frozen=True)
class Stopping:
    """A row ends with a stop id, at `max_tokens`, or when the loop guard trips.

    With `max_repeats="auto"` it trips when a token would carry on a phrase of 1 to 256 tokens that
    has come four times in a row and fills the last 64 tokens. Given `token_text`, it allows 256
    tokens to a phrase that is only layout, such as a table's empty cells or a rule.

    With a number for `max_repeats`, it trips only when a token would follow that many generated
    copies of itself. It is off by default. It never trips on `repeatable_ids` alone, such as the
    zeros of a large number.
    """

    max_tokens: int = 256
    stop_token_ids: TokenIds = ()
    max_repeats: MaxRepeats = None
    repeatable_ids: frozenset[int] = frozenset()
    token_text: Callable[[Sequence[int]], str] | None = field(
        default=None, compare=False, repr=False
    )

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "max_tokens", integer("Stopping", "max_tokens", self.max_tokens, 1)
        )
        for name, kind in (("stop_token_ids", tuple), ("repeatable_ids", frozenset)):
            token_ids = checked_ids(name, getattr(self, name), lowest=-1)  # -1 for no token
            object.__setattr__(self, name, kind(token_ids))
        limit = self.max_repeats
        if limit not in (None, "auto") and not (isinstance(limit, Integral) and int(limit) >= 1):
            raise ValueError(
                f'max_repeats must be an integer of at least 1, "auto" or None, not {limit!r}'
            )
        if self.token_text is not None:
            require_function("token_text", self.token_text)

    def may_loop(self, generated: Sequence[int], token_ids: TokenIds) -> bool:
        """False if none of `token_ids` can trip the guard, which saves asking about each."""
        if type(self).is_loop is Stopping.is_loop and self.max_repeats in (None, "auto"):
            return self.max_repeats == "auto" and _has_echo(generated, token_ids)
        return True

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
