"""What a request asks for: how tokens are drawn, and when its row ends."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import mlx.core as mx

from mlx_commit.contract.constants import INT32_MAX, Size
from mlx_commit.decoding.checks import checked_ids, require_function, require_type
from mlx_commit.decoding.protocols import Grammar, TokenIds
from mlx_commit.ops.arguments import integer, number

MaxRepeats = int | Literal["auto"] | None

# The ops work in float32, which holds this number and its reciprocal.
LARGEST = 2.0**126


class _Biases(Mapping[int, float]):
    """A checked copy of `{id: bias}` that cannot change, and so can be hashed."""

    def __init__(self, given: Any) -> None:
        ids = checked_ids("logit_bias", require_type("logit_bias", given, Mapping))  # type: ignore[type-abstract]
        biases = (
            x if x == -math.inf else number("Sampling", "logit_bias", x, -LARGEST, LARGEST)
            for x in given.values()
        )
        self._biases = dict(zip(ids, map(float, biases), strict=True))

    def __getitem__(self, token: int) -> float:
        return self._biases[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self._biases)

    def __len__(self) -> int:
        return len(self._biases)

    def __hash__(self) -> int:
        return hash(frozenset(self._biases.items()))

    def __repr__(self) -> str:
        return repr(self._biases)


@dataclass(frozen=True)
class Sampling:
    """How a request's tokens are drawn, in any loop. The default is greedy, with nothing edited.

    The fields that are not listed here are the ops' options of the same names.

    Attributes:
        top_k: At 1 the draw is greedy, so the lowest id wins a tie.
        repetition_window: How many of the last tokens the repetition penalty covers, the prompt's
            included.
        seed: With a token's place in the output, it decides that token's draw. Without one, each
            row takes its own from MLX's random state.
        score_temperature: The temperature at which confidence and entropy are judged, before
            `top_k`, `top_p` and `min_p`. By default it is the model's own.
        presence_penalty: Like `frequency_penalty`, it covers all the output and none of the prompt.
        top_logprobs: How many alternatives each token reports, up to 256.
        grammar: What the output must match. Each row works on its own copy.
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
    logit_bias: Mapping[int, float] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_logprobs: int = 0
    grammar: Grammar | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        def normalize(name: str, check: Any, *limits: float, **options: bool) -> None:
            value = check("Sampling", name, getattr(self, name), *limits, **options)
            object.__setattr__(self, name, value)

        # A server passes None for what its client left out.
        for name in ("suppress_ids", "presence_penalty", "frequency_penalty", "top_logprobs"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, getattr(Sampling, name))
        normalize("temperature", number, 0)
        normalize("repetition_window", integer, 1)
        normalize("presence_penalty", number, -LARGEST, LARGEST)
        normalize("frequency_penalty", number, -LARGEST, LARGEST)
        normalize("top_logprobs", integer, 0, int(Size.MOST_TOP_TOKENS))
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
        object.__setattr__(self, "suppress_ids", checked_ids("suppress_ids", self.suppress_ids))
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _Biases(self.logit_bias) or None)
        if self.grammar is not None and not isinstance(self.grammar, Grammar):
            raise ValueError(
                "grammar must be an llguidance LLMatcher or have the methods of decoding.Grammar, "
                f"not {type(self.grammar).__name__}"
            )

    @property
    def is_greedy(self) -> bool:
        return not self.temperature or self.top_k == 1

    @property
    def penalizes_recent(self) -> bool:
        return self.repetition_penalty not in (None, 1)

    @property
    def penalizes_output(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)

    def pick_seed(self) -> int:
        """The seed, or else one from MLX's random state. Greedy decoding repeats without one."""
        if self.seed is not None:
            return int(self.seed)
        return 0 if self.is_greedy else int(mx.random.randint(0, INT32_MAX))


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
