"""The built-in acceptance rules, each one launch.

Unless a rule says otherwise, a row with candidates accepts at least its best one. Ties go to the
lowest position. A NaN score ranks last, and never passes a rule. Each number may be an array with
one value for each row, and a row whose value is out of range accepts nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ClassVar, Literal

import mlx.core as mx

from ..backends.dispatch import dispatch
from ..backends.streams import StreamOrDevice
from ..contract.acceptance import ACCEPT_DRAFT, ACCEPT_RANKED, ACCEPT_THRESHOLD, Acceptance
from ..contract.constants import INT32_MAX, Ranking
from ..contract.schema import Kernel
from .acceptance import AcceptanceRule, Proposal, checked_proposal
from .arguments import as_mask, by_row, id_tuple, integer, number, stop_ids_by_row
from .stats import TokenStats


class _FusedRule(AcceptanceRule, ABC):
    _by_row: ClassVar[tuple[str, ...]]  # the fields that may be arrays

    @property
    def batch_key(self) -> Hashable:
        # A subclass may have numbers or code that we know nothing of.
        return (type(self), self._variant) if self._is_built_in else id(self)

    def batched(self, rules: Sequence[Any]) -> AcceptanceRule:
        if not self._is_built_in:
            return self
        columns = {name: [getattr(rule, name) for rule in rules] for name in self._by_row}
        arrays = {name: _stacked(x) for name, x in columns.items() if x.count(x[0]) < len(x)}
        return replace(self, **arrays)  # type: ignore[type-var]

    def for_row(self, place: int, rows: int) -> AcceptanceRule:
        numbers = {}
        for name in self._by_row if self._is_built_in else ():
            if isinstance(value := getattr(self, name), mx.array):
                value = mx.atleast_2d(value) if name == "stop_token_ids" else value.flatten()
                if len(value) not in (1, rows):
                    raise ValueError(
                        f"the rule has {len(value)} values of {name} for {rows} prompts"
                    )
                numbers[name] = value[place % len(value)].tolist()
        return replace(self, **numbers) if numbers else self  # type: ignore[type-var]

    @property
    def _variant(self) -> Hashable:
        """The settings that all rows of a launch share."""
        return None

    @property
    def _is_built_in(self) -> bool:
        return type(self).__module__ == __name__

    def accept(self, proposal: Proposal, candidates: mx.array) -> mx.array:
        return self._launch(proposal, candidates, None)

    def __call__(
        self,
        proposal: Proposal | TokenStats,
        candidates: mx.array | None = None,
        *,
        stream: StreamOrDevice = None,
    ) -> mx.array:
        if type(self).accept is not _FusedRule.accept:
            return super().__call__(proposal, candidates, stream=stream)
        # The kernels mind the candidates themselves, which saves a launch before and one after.
        proposal, _ = checked_proposal(self, proposal, candidates)
        return self._launch(proposal, as_mask(candidates, stream), stream)

    @abstractmethod
    def _kernel(self, proposal: Proposal, stream: StreamOrDevice) -> tuple[Kernel, dict[str, Any]]:
        """The kernel, and its operands and settings by name."""

    def _launch(
        self, proposal: Proposal, candidates: mx.array | None, stream: StreamOrDevice
    ) -> mx.array:
        kernel, values = self._kernel(proposal, stream)
        arrays = {name: x for name, x in values.items() if x is None or isinstance(x, mx.array)}
        settings = Acceptance(**{name: x for name, x in values.items() if name not in arrays})
        operands = kernel.Operands(candidates=candidates, **arrays)
        accepted: mx.array = dispatch(kernel, operands, settings, stream).accepted
        return accepted

    def _require(self, name: str, check: Callable[..., Any], *limits: float) -> None:
        """Check a number now. An array is checked against the batch, when the rule is called."""
        if not isinstance(value := getattr(self, name), mx.array):
            check(type(self).__name__, name, value, *limits)

    def _setting(
        self, name: str, proposal: Proposal, stream: StreamOrDevice, integers: bool = False
    ) -> Any:
        value = getattr(self, name)
        if isinstance(value, mx.array):
            batch = len(getattr(proposal, self.needs[0]))
            return by_row(type(self).__name__, name, value, batch, stream, integers=integers)
        return min(INT32_MAX if value is None else value, INT32_MAX) if integers else value


def _stacked(values: list[Any]) -> mx.array:
    """The rows' numbers, where None is no limit, or their lists of ids."""
    if isinstance(values[0], tuple):
        width = max(map(len, values))
        return mx.array([ids + (-1,) * (width - len(ids)) for ids in values], mx.int64)
    if all(isinstance(x, Integral | None) for x in values):
        return mx.array([INT32_MAX if x is None else min(int(x), INT32_MAX) for x in values])
    return mx.array([float(x) for x in values])


@dataclass(frozen=True)
class Threshold(_FusedRule):
    """Accept a confidence of at least ``threshold``, or with ``strict``, above it.

    If none reaches it, accept the best candidate, unless ``at_least_one`` is false.
    """

    threshold: float | mx.array = 0.9
    strict: bool = False
    at_least_one: bool = True

    _by_row = ("threshold",)

    @property
    def _variant(self) -> Hashable:
        return bool(self.strict), bool(self.at_least_one)

    def __post_init__(self) -> None:
        self._require("threshold", number, 0, 1)

    def _kernel(self, proposal: Proposal, stream: StreamOrDevice) -> tuple[Kernel, dict[str, Any]]:
        return ACCEPT_THRESHOLD, {
            "scores": proposal.confidence,
            "threshold": self._setting("threshold", proposal, stream),
            "strict": bool(self.strict),
            "at_least_one": bool(self.at_least_one),
        }


@dataclass(frozen=True)
class EntropyBound(_FusedRule):
    """Accept in order of rising entropy, while the earlier entropies sum to at most ``bound``."""

    bound: float | mx.array = 0.1

    _by_row = ("bound",)

    def __post_init__(self) -> None:
        self._require("bound", number, 0)

    @property
    def needs(self) -> tuple[str, ...]:
        return ("entropy",)

    def _kernel(self, proposal: Proposal, stream: StreamOrDevice) -> tuple[Kernel, dict[str, Any]]:
        return ACCEPT_RANKED, {
            "scores": proposal.entropy,
            "ranking": Ranking.ENTROPY_BOUND,
            "ascending": True,
            "threshold": self._setting("bound", proposal, stream),
        }


@dataclass(frozen=True)
class Factor(_FusedRule):
    """Accept the nth best if its confidence reaches ``1 - factor / (n + 1)`` and ``threshold``."""

    factor: float | mx.array = 1.0
    threshold: float | mx.array = 0.0

    _by_row = ("factor", "threshold")

    def __post_init__(self) -> None:
        self._require("factor", number, 0)
        self._require("threshold", number, 0, 1)

    def _kernel(self, proposal: Proposal, stream: StreamOrDevice) -> tuple[Kernel, dict[str, Any]]:
        return ACCEPT_RANKED, {
            "scores": proposal.confidence,
            "ranking": Ranking.FACTOR,
            "factor": self._setting("factor", proposal, stream),
            "threshold": self._setting("threshold", proposal, stream),
        }


@dataclass(frozen=True)
class CumulativeProduct(_FusedRule):
    """Accept from the best down, while the product of confidences is at least ``threshold``."""

    threshold: float | mx.array = 0.9

    _by_row = ("threshold",)

    def __post_init__(self) -> None:
        self._require("threshold", number, 0, 1)

    def _kernel(self, proposal: Proposal, stream: StreamOrDevice) -> tuple[Kernel, dict[str, Any]]:
        return ACCEPT_RANKED, {
            "scores": proposal.confidence,
            "ranking": Ranking.PRODUCT,
            "threshold": self._setting("threshold", proposal, stream),
        }


@dataclass(frozen=True)
class TopK(_FusedRule):
    """Accept the ``k`` positions with the highest confidence or margin, or the lowest entropy.

    A ``k`` of 0 accepts nothing.
    """

    k: int | mx.array
    by: Literal["confidence", "margin", "entropy"] = "confidence"

    _by_row = ("k",)

    @property
    def _variant(self) -> Hashable:
        return self.by

    def __post_init__(self) -> None:
        self._require("k", integer, 0)
        if self.by not in ("confidence", "margin", "entropy"):
            raise ValueError(f"[TopK] by must be confidence, margin or entropy, not {self.by!r}.")

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.by,)

    def _kernel(self, proposal: Proposal, stream: StreamOrDevice) -> tuple[Kernel, dict[str, Any]]:
        return ACCEPT_RANKED, {
            "scores": getattr(proposal, self.by),
            "ranking": Ranking.TOP_K,
            "ascending": self.by == "entropy",
            "count": self._setting("k", proposal, stream, integers=True),
        }


@dataclass(frozen=True)
class DraftMatch(_FusedRule):
    """Accept the leading candidates whose draft equals the target's token, and one more.

    ``draft_ids[b, i]`` is the guess for the position where the target chose ``token_ids[b, i]``;
    use -1 where there is none. The run ends with a stop token, or at ``max_length``. Stop ids by
    row are an array ``[batch, n]``, padded with -1.
    """

    stop_token_ids: tuple[int, ...] | mx.array = ()
    max_length: int | mx.array | None = None

    _by_row = ("stop_token_ids", "max_length")

    def __post_init__(self) -> None:
        if not isinstance(self.stop_token_ids, mx.array):
            stop_ids = id_tuple("DraftMatch", "stop_token_ids", self.stop_token_ids)
            object.__setattr__(self, "stop_token_ids", stop_ids)
        if self.max_length is not None:
            self._require("max_length", integer, 1)

    @property
    def needs(self) -> tuple[str, ...]:
        return ("token_ids", "draft_ids")

    def _kernel(self, proposal: Proposal, stream: StreamOrDevice) -> tuple[Kernel, dict[str, Any]]:
        assert proposal.token_ids is not None
        batch = len(proposal.token_ids)
        return ACCEPT_DRAFT, {
            "token_ids": proposal.token_ids,
            "draft_ids": proposal.draft_ids,
            "stop_ids": stop_ids_by_row("DraftMatch", self.stop_token_ids, batch, stream),
            "count": self._setting("max_length", proposal, stream, integers=True),
        }
