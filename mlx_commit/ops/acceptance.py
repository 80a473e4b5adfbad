"""Rules that choose which proposed tokens of a canvas to accept, each in one launch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import mlx.core as mx

from ..backends import contract
from ..backends.contract import Kernel, StreamOrDevice
from ..backends.dispatch import dispatch
from ..backends.settings import INT32_MAX, Acceptance, Ranking
from .arguments import (
    all_integers,
    as_mask,
    canvas_shape,
    id_tuple,
    integer,
    number,
    require_shape,
    stop_id_array,
)
from .stats import TokenStats


class Proposal(NamedTuple):
    """What a rule may judge, each ``[batch, canvas]``. Only the rule's ``needs`` must be given."""

    token_ids: mx.array | None = None
    confidence: mx.array | None = None
    entropy: mx.array | None = None
    margin: mx.array | None = None
    draft_ids: mx.array | None = None

    @classmethod
    def from_stats(
        cls, stats: TokenStats, margin: mx.array | None = None, draft_ids: mx.array | None = None
    ) -> Self:
        """Propose the sampled tokens."""
        return cls(stats.sampled_ids, stats.sampled_confidence, stats.entropy, margin, draft_ids)


class AcceptanceRule(ABC):
    """Call a rule on a proposal to get the mask of accepted positions.

    A row with candidates accepts at least its best one, and a row with none accepts nothing.
    Ties go to the lowest position. A NaN score ranks last, and never passes a rule.
    """

    @property
    def needs(self) -> tuple[str, ...]:
        """The fields of :class:`Proposal` that the rule reads."""
        return ("confidence",)

    def __call__(
        self,
        proposal: Proposal | TokenStats,
        candidates: mx.array | None = None,
        *,
        stream: StreamOrDevice = None,
    ) -> mx.array:
        """Accept among ``candidates``, by default every position. All are ``[batch, canvas]``."""
        op = type(self).__name__
        if isinstance(proposal, TokenStats):
            proposal = Proposal.from_stats(proposal)
        if not isinstance(proposal, Proposal):
            raise ValueError(f"[{op}] proposal must be a TokenStats or a Proposal.")
        arrays = [getattr(proposal, name) for name in self.needs]
        for name, array in zip(self.needs, arrays, strict=True):
            if array is None:
                raise ValueError(f"[{op}] The rule needs {name}. Pass Proposal({name}=...).")
            require_shape(op, name, array, canvas_shape(op, self.needs[0], arrays[0]))
            if name.endswith("_ids") and not all_integers(array):
                raise ValueError(f"[{op}] {name} must be integers, not {array.dtype}.")
        require_shape(op, "candidates", candidates, arrays[0].shape, optional=True)
        kernel, settings, *constants = self._launch()
        inputs = *arrays, *constants, as_mask(candidates, stream)
        return dispatch(kernel, inputs, settings, stream)[0]

    @abstractmethod
    def _launch(self) -> tuple[Kernel, Acceptance, *tuple[mx.array, ...]]:
        """The kernel, its settings, and any inputs that the rule itself supplies."""


@dataclass(frozen=True)
class Threshold(AcceptanceRule):
    """Accept a confidence of at least ``threshold``, or with ``strict``, above it."""

    threshold: float = 0.9
    strict: bool = False

    def __post_init__(self) -> None:
        number("Threshold", "threshold", self.threshold, 0, 1)

    def _launch(self) -> tuple[Kernel, Acceptance]:
        return contract.accept_threshold, Acceptance(threshold=self.threshold, strict=self.strict)


@dataclass(frozen=True)
class EntropyBound(AcceptanceRule):
    """Accept in order of rising entropy, while the earlier entropies sum to at most ``bound``."""

    bound: float = 0.1

    def __post_init__(self) -> None:
        number("EntropyBound", "bound", self.bound, 0)

    @property
    def needs(self) -> tuple[str, ...]:
        return ("entropy",)

    def _launch(self) -> tuple[Kernel, Acceptance]:
        settings = Acceptance(Ranking.ENTROPY_BOUND, ascending=True, threshold=self.bound)
        return contract.accept_ranked, settings


@dataclass(frozen=True)
class Factor(AcceptanceRule):
    """Accept the nth best if its confidence reaches ``1 - factor / (n + 1)`` and ``threshold``."""

    factor: float = 1.0
    threshold: float = 0.0

    def __post_init__(self) -> None:
        number("Factor", "factor", self.factor, 0)
        number("Factor", "threshold", self.threshold, 0, 1)

    def _launch(self) -> tuple[Kernel, Acceptance]:
        settings = Acceptance(Ranking.FACTOR, threshold=self.threshold, factor=self.factor)
        return contract.accept_ranked, settings


@dataclass(frozen=True)
class CumulativeProduct(AcceptanceRule):
    """Accept from the best down, while the product of confidences is at least ``threshold``."""

    threshold: float = 0.9

    def __post_init__(self) -> None:
        number("CumulativeProduct", "threshold", self.threshold, 0, 1)

    def _launch(self) -> tuple[Kernel, Acceptance]:
        return contract.accept_ranked, Acceptance(Ranking.PRODUCT, threshold=self.threshold)


@dataclass(frozen=True)
class TopK(AcceptanceRule):
    """Accept the ``k`` positions with the highest confidence or margin, or the lowest entropy."""

    k: int
    by: Literal["confidence", "margin", "entropy"] = "confidence"

    def __post_init__(self) -> None:
        integer("TopK", "k", self.k, 1)
        if self.by not in ("confidence", "margin", "entropy"):
            raise ValueError(f"[TopK] by must be confidence, margin or entropy, not {self.by!r}.")

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.by,)

    def _launch(self) -> tuple[Kernel, Acceptance]:
        ascending, count = self.by == "entropy", min(self.k, INT32_MAX)
        return contract.accept_ranked, Acceptance(Ranking.TOP_K, ascending, count=count)


@dataclass(frozen=True)
class DraftMatch(AcceptanceRule):
    """Accept the leading candidates whose draft equals the target's token, and one more.

    ``draft_ids[b, i]`` is the guess for the position where the target chose ``token_ids[b, i]``;
    use -1 where there is none. The run ends with a stop token, or at ``max_length``.
    """

    stop_token_ids: tuple[int, ...] = ()
    max_length: int | None = None

    def __post_init__(self) -> None:
        stop_ids = id_tuple("DraftMatch", "stop_token_ids", self.stop_token_ids)
        object.__setattr__(self, "stop_token_ids", stop_ids)
        if self.max_length is not None:
            integer("DraftMatch", "max_length", self.max_length, 1)

    @property
    def needs(self) -> tuple[str, ...]:
        return ("token_ids", "draft_ids")

    def _launch(self) -> tuple[Kernel, Acceptance, mx.array]:
        stops = stop_id_array(self.stop_token_ids)
        count = min(self.max_length or INT32_MAX, INT32_MAX)
        return contract.accept_draft, Acceptance(count=count, stop_count=stops.size), stops.padded
