"""How tokens are drawn, and when a row ends."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_commit import TokenStats, token_stats, top_two_margin
from mlx_commit.decoding.protocols import TokenIds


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

    The guard trips when a token would follow `max_repeats` generated copies of itself. `None`
    turns it off, and it lets `repeatable_ids` through, such as the zeros of a large number.
    """

    max_tokens: int = 256
    stop_token_ids: TokenIds = ()
    max_repeats: int | None = 5
    repeatable_ids: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        if self.max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, not {self.max_tokens}")
        if self.max_repeats is not None and self.max_repeats < 1:
            raise ValueError(f"max_repeats must be at least 1, or None, not {self.max_repeats}")

    def is_loop(self, generated: Sequence[int], token: int) -> bool:
        if self.max_repeats is None or token in self.repeatable_ids:
            return False
        return generated[-self.max_repeats :].count(token) == self.max_repeats
