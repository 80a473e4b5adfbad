"""What may change from one step of a block to the next, and when a block may end early."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlx_commit.decoding.protocols import TokenIds
from mlx_commit.ops.arguments import integer, number


class Progress(NamedTuple):
    """How far a row is through its block. A schedule is a function of this."""

    step: int
    """The steps that the block has had, so 0 in the first."""
    steps: int
    """The most that it may have."""
    width: int
    open: int
    """How many positions have not been accepted."""


def even_share(progress: Progress) -> int:
    """The block's tokens, spread evenly over its steps. The first steps take the remainder."""
    share, remainder = divmod(progress.width, progress.steps)
    return share + (progress.step < remainder)


def linear(start: float, end: float) -> Callable[[Progress], float]:
    """A value that is `start` in the first step, and would reach `end` one step after the last."""
    return lambda at: end + (start - end) * ((at.steps - at.step) / at.steps)


@dataclass(frozen=True)
class EarlyStop:
    """Ends a block that is stable and confident.

    Its likeliest tokens must be those of the `stable_steps` steps before, and its mean entropy
    below `mean_entropy`.
    """

    stable_steps: int = 1
    mean_entropy: float = 0.005

    def __post_init__(self) -> None:
        integer("EarlyStop", "stable_steps", self.stable_steps, 0)
        number("EarlyStop", "mean_entropy", self.mean_entropy, 0)

    def is_met(self, likeliest: Sequence[TokenIds], entropy: Sequence[float]) -> bool:
        """`likeliest` has the tokens of each step so far, and `entropy` is the last step's."""
        recent = likeliest[-self.stable_steps - 1 :]
        is_stable = recent.count(recent[-1]) > self.stable_steps
        return is_stable and sum(entropy) / len(entropy) < self.mean_entropy
