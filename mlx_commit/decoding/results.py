"""What the loops hand back: a stream of steps that adds up to one result per row."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from mlx_commit.decoding.protocols import TokenIds
from mlx_commit.decoding.sampler.guesses import Alternatives

StepReason = Literal["budget", "jump", "wait", "rule", "block", "next", "draft"]
StopReason = Literal["stop", "length", "loop", "grammar", "cancelled"]


@dataclass(frozen=True)
class Step:
    """What one forward pass did for one row.

    `proposal` and the figures that go with it begin at `start`. A token that an earlier pass fixed
    keeps the figures that it had then. They stay packed until they are read, as few ever are.
    """

    row: int
    number: int
    """The pass, counted from 1."""
    start: int
    """How many tokens the row had committed before."""
    _proposal: Sequence[int] = field(hash=False)
    _confidence: Sequence[float] = field(hash=False)
    _entropy: Sequence[float] = field(hash=False)
    accepted: tuple[int, ...]
    """The offsets into `proposal` that this pass fixed. A rule may fix some past the prefix."""
    length: int
    """How many tokens of `proposal` were committed."""
    reason: StepReason
    """`budget`, `jump` or `wait` from a policy, `rule` from an acceptance rule, `block` when a
    block's step limit or early stop took what was still open, `draft` when a draft was checked,
    and `next` for the plain next token."""
    stop_reason: StopReason | None
    """Set on the row's last step."""
    _logprobs: Sequence[float] | None = field(default=None, hash=False)
    _top_logprobs: Sequence[Alternatives] | None = field(default=None, hash=False)
    _shown: Sequence[int] = field(default=(), compare=False, repr=False)
    guessed: int = 0
    """How many tokens its draft had."""
    kept: int = 0
    """How many of those were committed."""

    @property
    def token_ids(self) -> TokenIds:
        """The tokens that this step committed."""
        return tuple(self._proposal[: self.length])

    @property
    def input_ids(self) -> TokenIds:
        """What the model saw: the prompt, the tokens after it, and the block, canvas or draft."""
        return tuple(self._shown)

    @cached_property
    def proposal(self) -> TokenIds:
        return tuple(self._proposal)

    @cached_property
    def confidence(self) -> tuple[float, ...]:
        """Each proposed token's probability, as budgets and rules judge it."""
        return tuple(self._confidence)

    @cached_property
    def entropy(self) -> tuple[float, ...]:
        return tuple(self._entropy)

    @cached_property
    def logprobs(self) -> tuple[float, ...]:
        """The model's own log-probability of each proposed token, under its softcap alone."""
        if self._logprobs is not None:
            return tuple(self._logprobs)
        return tuple(math.log(p) if p else -math.inf for p in self._confidence)

    @cached_property
    def top_logprobs(self) -> tuple[Alternatives, ...]:
        """The model's likeliest tokens at each position, best first, as `(id, logprob)` pairs."""
        return tuple(self._top_logprobs or [()] * len(self._proposal))


@dataclass
class Result:
    """One row's output so far."""

    steps: list[Step] = field(default_factory=list)
    cancelled: bool = False
    row: int = 0

    @property
    def token_ids(self) -> list[int]:
        """The committed tokens, ending with the stop id if there was one."""
        return [token for step in self.steps for token in step.token_ids]

    @property
    def confidence(self) -> list[float]:
        """The probability of each committed token."""
        return [value for step in self.steps for value in step.confidence[: step.length]]

    @property
    def logprobs(self) -> list[float]:
        return [value for step in self.steps for value in step.logprobs[: step.length]]

    @property
    def top_logprobs(self) -> list[Alternatives]:
        return [pairs for step in self.steps for pairs in step.top_logprobs[: step.length]]

    @property
    def stop_reason(self) -> StopReason | None:
        if self.cancelled:
            return "cancelled"
        return self.steps[-1].stop_reason if self.steps else None

    @property
    def forward_passes(self) -> int:
        """The pass over the prompt counts as one with the first step's."""
        return len(self.steps)

    @property
    def tokens_per_pass(self) -> float:
        return len(self.token_ids) / max(self.forward_passes, 1)

    @property
    def idle_passes(self) -> int:
        """The passes that fixed no token."""
        return sum(not step.accepted for step in self.steps)

    @property
    def jump_share(self) -> float:
        """The share of forced jumps among the passes that were not idle."""
        jumps = sum(step.reason == "jump" for step in self.steps)
        return jumps / max(self.forward_passes - self.idle_passes, 1)


class Results(list[Result]):
    """The rows that have not been released, in order. An index from 0 up is a row's number."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) or (row := operator.index(index)) < 0:
            return super().__getitem__(index)
        if row < len(self) and (result := super().__getitem__(row)).row == row:
            return result
        for result in self:
            if result.row == row:
                return result
        raise IndexError(f"row {row} has been released, or was never admitted")


class DecodeError(ValueError):
    """A row cannot go on, and raises this until it is cancelled.

    `results` holds what every row had committed.
    """

    def __init__(self, row: int, step: int, problem: str) -> None:
        super().__init__(f"row {row}, step {step}: {problem}")
        self.row = row
        self.step = step
        self.problem = problem
        self.results = Results()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.row, self.step, self.problem), vars(self)


class DecodeInterrupt(KeyboardInterrupt):
    """Ctrl-C during a step. `results` holds what every row had committed."""

    def __init__(self, results: Results) -> None:
        super().__init__()
        self.results = results

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.results,)
