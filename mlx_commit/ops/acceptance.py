"""What an acceptance rule is: a choice of which proposed tokens of a canvas to accept."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import mlx.core as mx

from ..backends.streams import StreamOrDevice, on_stream
from .arguments import all_integers, canvas_shape, describe, require_shape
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


RuleFunction: TypeAlias = Callable[[Proposal, mx.array], mx.array]


class AcceptanceRule:
    """Call a rule on a proposal to get the mask of accepted positions.

    To write a rule, override :meth:`accept`, and :attr:`needs` unless it reads only the confidence.
    ``a | b`` accepts what either rule does, and ``a & b`` what both do. Either side may be a plain
    function with the arguments of :meth:`accept`.
    """

    @property
    def needs(self) -> tuple[str, ...]:
        """The fields of :class:`Proposal` that the rule reads."""
        return ("confidence",)

    def may_read(self, field: str) -> bool:
        """Whether a loop should work out this field. A plain function may read any."""
        return field in self.needs

    @property
    def batch_key(self) -> Hashable:
        """In a loop, rows whose rules have equal keys share one call, of their `batched` rule."""
        return id(self)

    def batched(self, rules: Sequence[Any]) -> "AcceptanceRule":
        """One rule that treats row ``b`` as ``rules[b]`` does. All have this rule's key."""
        return self

    def for_row(self, place: int, rows: int) -> "AcceptanceRule":
        """The rule of one row, if this one has numbers for each of ``rows``."""
        return self

    def accept(self, proposal: Proposal, candidates: mx.array) -> mx.array:
        """A bool mask ``[batch, canvas]``. Whatever it says, only candidates are accepted."""
        raise NotImplementedError(
            f"{type(self).__name__} must define accept(proposal, candidates)."
        )

    def __call__(
        self,
        proposal: Proposal | TokenStats,
        candidates: mx.array | None = None,
        *,
        stream: StreamOrDevice = None,
    ) -> mx.array:
        """Accept among ``candidates``, by default every position. All are ``[batch, canvas]``."""
        proposal, shape = checked_proposal(self, proposal, candidates)
        with on_stream(stream):
            candidates = mx.ones(shape, mx.bool_) if candidates is None else candidates
            accepted = self.accept(proposal, candidates.astype(mx.bool_))
            require_shape(_name(self), "the mask that the rule returned", accepted, shape)
            return mx.logical_and(accepted, candidates, stream=stream)

    def __or__(self, other: RuleFunction) -> "AcceptanceRule":
        return _Combination(mx.logical_or, (self, as_rule(other)))

    def __and__(self, other: RuleFunction) -> "AcceptanceRule":
        return _Combination(mx.logical_and, (self, as_rule(other)))

    __ror__ = __or__
    __rand__ = __and__


def as_rule(rule: RuleFunction) -> AcceptanceRule:
    """A rule as it is, or a function of ``(proposal, candidates)`` as a rule."""
    if isinstance(rule, AcceptanceRule):
        return rule
    if not callable(rule) or isinstance(rule, type):
        raise TypeError(
            f"A rule is an AcceptanceRule or a function of (proposal, candidates), not {rule!r}."
        )
    return _Function(rule)


def _name(rule: AcceptanceRule) -> str:
    return repr(rule) if isinstance(rule, _Function | _Combination) else type(rule).__name__


def checked_proposal(
    rule: AcceptanceRule, proposal: Proposal | TokenStats, candidates: mx.array | None
) -> tuple[Proposal, tuple[int, ...]]:
    """The proposal, and the shape of its arrays."""
    op = _name(rule)
    if isinstance(proposal, TokenStats):
        proposal = Proposal.from_stats(proposal)
    if not isinstance(proposal, Proposal):
        raise ValueError(f"[{op}] proposal must be a TokenStats or a Proposal.")
    names = rule.needs or [name for name, x in proposal._asdict().items() if x is not None]
    shape = None
    for name in names or ["confidence"]:
        if (array := getattr(proposal, name)) is None:
            raise ValueError(f"[{op}] The rule needs {name}. Pass Proposal({name}=...).")
        shape = shape or canvas_shape(op, name, array)
        require_shape(op, name, array, shape)
        if name.endswith("_ids") and not all_integers(array):
            raise ValueError(f"[{op}] {name} must be integers, not {describe(array)}.")
    assert shape is not None
    require_shape(op, "candidates", candidates, shape, optional=True)
    return proposal, shape


@dataclass(frozen=True)
class _Function(AcceptanceRule):
    function: RuleFunction

    @property
    def needs(self) -> tuple[str, ...]:
        return ()

    def may_read(self, field: str) -> bool:
        return True

    @property
    def batch_key(self) -> Hashable:
        return id(self.function)

    def accept(self, proposal: Proposal, candidates: mx.array) -> mx.array:
        return self.function(proposal, candidates)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


@dataclass(frozen=True)
class _Combination(AcceptanceRule):
    combine: Callable[..., mx.array]
    rules: tuple[AcceptanceRule, AcceptanceRule]

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for rule in self.rules for name in rule.needs))

    def may_read(self, field: str) -> bool:
        return any(rule.may_read(field) for rule in self.rules)

    @property
    def batch_key(self) -> Hashable:
        return self.combine, *(rule.batch_key for rule in self.rules)

    def batched(self, rules: Sequence[Any]) -> AcceptanceRule:
        left, right = zip(*(rule.rules for rule in rules), strict=True)
        return _Combination(self.combine, (left[0].batched(left), right[0].batched(right)))

    def for_row(self, place: int, rows: int) -> AcceptanceRule:
        left, right = (rule.for_row(place, rows) for rule in self.rules)
        return _Combination(self.combine, (left, right))

    def accept(self, proposal: Proposal, candidates: mx.array) -> mx.array:
        return self(proposal, candidates)

    def __call__(
        self,
        proposal: Proposal | TokenStats,
        candidates: mx.array | None = None,
        *,
        stream: StreamOrDevice = None,
    ) -> mx.array:
        proposal, _ = checked_proposal(self, proposal, candidates)
        where = {} if stream is None else {"stream": stream}
        return self.combine(*(rule(proposal, candidates, **where) for rule in self.rules), **where)

    def __repr__(self) -> str:
        sign = " | " if self.combine is mx.logical_or else " & "
        return f"({sign.join(map(repr, self.rules))})"
