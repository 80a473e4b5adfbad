"""What the loops hand back: a stream of steps that adds up to one result per row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from mlx_commit.decoding.device import Clock
from mlx_commit.decoding.protocols import TokenIds

Reason = Literal["budget", "jump", "wait", "rule", "block", "next", "draft"]
StopReason = Literal["stop", "length", "loop", "cancelled"]


class _Packed:
    """A field that reads as a tuple. It keeps a packed array until then, as few are ever read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, step: object, values: Sequence[Any]) -> None:
        vars(step)[self._name] = values

    def __get__(self, step: object, owner: type | None = None) -> tuple[Any, ...]:
        if step is None:
            raise AttributeError(self._name)
        values = vars(step)[self._name] = tuple(vars(step)[self._name])
        return values


@dataclass(frozen=True)
class Step:
    """What one forward pass did for one row."""

    row: int
    number: int
    """The pass, counted from 1."""
    start: int
    """How many tokens the row had committed before. The tuples below begin at that position."""
    proposal: TokenIds
    confidence: tuple[float, ...]
    """Each proposed token's probability. A token that was fixed earlier keeps the one it had."""
    entropy: tuple[float, ...]
    accepted: tuple[int, ...]
    """The offsets into `proposal` that this pass fixed. A rule may fix some past the prefix."""
    length: int
    """How many tokens of `proposal` were committed."""
    reason: Reason
    """`budget`, `jump` or `wait` from a policy, `rule` from an acceptance rule, `block` when a
    block's step limit or early stop took what was still open, `draft` when a draft was checked,
    and `next` for the plain next token."""
    stop_reason: StopReason | None
    """Set on the row's last step: a stop id, the token limit, or the loop guard."""

    @property
    def token_ids(self) -> TokenIds:
        """The tokens that this step committed."""
        return tuple(vars(self)["proposal"][: self.length])  # the rest stays packed


for _name in ("proposal", "confidence", "entropy"):
    setattr(Step, _name, _Packed(_name))


@dataclass
class Result:
    """One row's output so far."""

    steps: list[Step] = field(default_factory=list)
    cancelled: bool = False

    @property
    def token_ids(self) -> list[int]:
        """The committed tokens, ending with the stop id if there was one."""
        return [token for step in self.steps for token in step.token_ids]

    @property
    def confidence(self) -> list[float]:
        """The probability of each committed token."""
        return [value for step in self.steps for value in step.confidence[: step.length]]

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


class DecodeError(ValueError):
    """A row cannot go on. `results` holds what every row had committed."""

    def __init__(self, row: int, step: int, problem: str) -> None:
        super().__init__(f"row {row}, step {step}: {problem}")
        self.row = row
        self.step = step
        self.problem = problem
        self.results: list[Result] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.row, self.step, self.problem), vars(self)


class DecodeInterrupt(KeyboardInterrupt):
    """Ctrl-C during a step. `results` holds what every row had committed."""

    def __init__(self, results: list[Result]) -> None:
        super().__init__()
        self.results = results

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.results,)


class Decoding:
    """A decode that advances as it is iterated, and keeps every step that it has yielded."""

    def __init__(self, steps: Iterator[Step], rows: int = 1, clock: Clock | None = None) -> None:
        self._steps = steps
        self._clock = clock or Clock()
        self._failure: Exception | None = None
        self.results = [Result() for _ in range(rows)]

    @property
    def result(self) -> Result:
        """The first row's result."""
        return self.results[0]

    @property
    def model_seconds(self) -> float:
        """The time spent calling the model and waiting for the device, which runs our ops too."""
        return self._clock.seconds

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        if self._failure is not None:
            raise self._failure
        try:
            step = next(self._steps)
            self.results[step.row].steps.append(step)
        except StopIteration:
            raise
        except Exception as error:
            self._fail(error)
            raise
        except KeyboardInterrupt as interrupt:
            row = next((i for i, each in enumerate(self.results) if not each.stop_reason), None)
            if row is not None:
                number = self.results[row].forward_passes + 1
                self._fail(DecodeError(row, number, "the decode was interrupted; start a new one"))
            raise DecodeInterrupt(self.results) from interrupt
        return step

    def finish(self) -> Self:
        """Run the remaining steps. After a failure it raises again, as the results are cut."""
        for _ in self:
            pass
        return self

    def _fail(self, error: Exception) -> None:
        if isinstance(error, DecodeError):
            error.results = self.results
        self._failure = error
