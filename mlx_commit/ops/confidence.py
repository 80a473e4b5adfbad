"""How far a proposed token can be trusted, given its probability and the entropy around it."""

import math
from functools import lru_cache
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx

from ..backends.dispatch import dispatch
from ..backends.streams import StreamOrDevice
from ..contract.policy import COMMIT_CONFIDENCE, Confidence
from .arguments import CONSTANT_TYPES, from_numpy, scalar
from .options import Number

FUSED_EPS = 1e-6


def commit_target_confidence_bias(
    target_confidence: float | None, failure_budget: float = 0.2, budget_safety_ratio: float = 0.85
) -> float:
    """The log-odds that lift a token of ``target_confidence`` safely inside the budget.

    It is 0 without a target strictly between 0 and 1, and never negative.
    """
    if target_confidence is None or target_confidence <= 0 or target_confidence >= 1:
        return 0.0
    allowed_risk = max(min(budget_safety_ratio * failure_budget, 1 - target_confidence), 1e-4)
    return max(_log_odds(1 - allowed_risk) - _log_odds(target_confidence), 0.0)


def _log_odds(p: float) -> float:
    return math.log(p / (1 - p))


def fused_commit_confidence(
    proposal_confidence: mx.array,
    token_entropy: mx.array,
    *,
    eps: Number = FUSED_EPS,
    entropy_weight: Number = 1.0,
    confidence_power: Number = 2.0,
    top_k: int | None = None,
    min_p: float | None = None,
    target_confidence: float | None = None,
    failure_budget: float = 0.2,
    stream: StreamOrDevice = None,
    vocab_size: None = None,
) -> mx.array:
    """``sigmoid(logit(p) + bias - entropy_weight * excess) ** confidence_power``, in float32.

    ``excess`` is the entropy beyond that of a coin with bias ``p``. The two inputs broadcast,
    and gradients flow to both. A NaN probability is read as 0.5, and a NaN entropy as 0.
    ``eps``, ``entropy_weight`` and ``confidence_power`` may be arrays that broadcast and take
    gradients too. Pure MLX then serves.

    Args:
        proposal_confidence: The probability ``p`` of each proposed token.
        token_entropy: The entropy of its distribution, in nats.
        eps: Both ``p`` and the result are kept within ``[eps, 1 - eps]``.
        entropy_weight: How strongly excess entropy counts against a token.
        confidence_power: Higher values are more cautious.
        top_k: Cap the excess at what this many rival tokens could hold.
        min_p: Cap the excess at what the rivals that pass this filter could hold.
        target_confidence: With ``failure_budget``, sets the bias; see
            :func:`commit_target_confidence_bias`.
        vocab_size: Refused, since code that passes it expects :mod:`mlx_commit.compat.mk1`.
    """
    if vocab_size is not None:
        raise _unexpected("fused_commit_confidence", {"vocab_size"})
    settings = confidence_settings(
        eps, entropy_weight, confidence_power, top_k, min_p, target_confidence, failure_budget
    )
    return apply_confidence(proposal_confidence, token_entropy, settings, stream)


_KEYWORDS = frozenset(fused_commit_confidence.__kwdefaults__ or ()) - {"stream", "vocab_size"}


def fused_commit_failure_rate(
    proposal_confidence: mx.array, token_entropy: mx.array, **kwargs: Any
) -> mx.array:
    """One minus :func:`fused_commit_confidence`, with the same keywords and in one launch."""
    stream = kwargs.pop("stream", None)
    if not _KEYWORDS.issuperset(kwargs):
        raise _unexpected("fused_commit_failure_rate", kwargs.keys() - _KEYWORDS)
    settings = confidence_settings(**kwargs, complement=True)
    return apply_confidence(proposal_confidence, token_entropy, settings, stream)


def _unexpected(op: str, keywords: set[str]) -> TypeError:
    if "vocab_size" in keywords:
        return TypeError(
            f"[{op}] vocab_size is a keyword of the older Mk1 policy, which decides differently. "
            "For that policy, use mlx_commit.compat.mk1."
        )
    return TypeError(
        f"[{op}] Unexpected keyword {min(keywords)!r}. It takes {', '.join(sorted(_KEYWORDS))}."
    )


class ConfidenceSettings(NamedTuple):
    record: Any  # a `Confidence`, or if a setting is an array, its fields for the fallback
    fusable: bool


def confidence_settings(
    eps: Number = FUSED_EPS,
    entropy_weight: Number = 1.0,
    confidence_power: Number = 2.0,
    top_k: int | None = None,
    min_p: float | None = None,
    target_confidence: float | None = None,
    failure_budget: float = 0.2,
    *,
    complement: bool = False,
    keep_nan: bool = False,
) -> ConfidenceSettings:
    given = eps, entropy_weight, confidence_power, top_k, min_p, target_confidence, failure_budget
    is_constant = CONSTANT_TYPES.issuperset(map(type, given))
    return (_remembered if is_constant else _settings)(*given, complement, keep_nan)


def _settings(
    eps: Any,
    entropy_weight: Any,
    power: Any,
    top_k: Any,
    min_p: Any,
    target_confidence: Any,
    failure_budget: Any,
    complement: bool,
    keep_nan: bool,
) -> ConfidenceSettings:
    eps, entropy_weight, power = elementwise = [
        x if isinstance(x, Real) else from_numpy(x) for x in (eps, entropy_weight, power)
    ]
    kind = SimpleNamespace if any(isinstance(x, mx.array) for x in elementwise) else Confidence
    record = kind(
        floor=eps,
        ceiling=1 - eps,
        entropy_weight=entropy_weight,
        power=power,
        bias=commit_target_confidence_bias(scalar(target_confidence), scalar(failure_budget)),
        top_k=scalar(top_k) if top_k is not None and top_k > 0 else 0,
        min_p=scalar(min_p) if min_p is not None and min_p > 0 else 0,
        keep_nan=keep_nan,
        complement=complement,
    )
    return ConfidenceSettings(record, isinstance(record, Confidence) and _is_fusable(record))


_remembered = lru_cache(maxsize=256)(_settings)


def _is_fusable(settings: Confidence) -> bool:
    """Whether a fused kernel stays within 2e-6. Extreme settings magnify rounding beyond that."""
    return bool(
        0 < settings.floor <= settings.ceiling < 1
        and 0.25 <= settings.power <= 10
        and abs(settings.entropy_weight) <= 50
        and math.isfinite(settings.bias + settings.top_k + settings.min_p)
    )


def apply_confidence(
    confidence: mx.array, entropy: mx.array, settings: ConfidenceSettings, stream: StreamOrDevice
) -> mx.array:
    record, fusable = settings
    if confidence.shape != entropy.shape:
        confidence, entropy = mx.broadcast_arrays(confidence, entropy, stream=stream)
    if fusable and confidence.ndim == 0:
        confidence = mx.flatten(confidence, stream=stream)
        return apply_confidence(confidence, entropy, settings, stream).squeeze(stream=stream)
    operands = COMMIT_CONFIDENCE.Operands(confidence, entropy)
    fused: mx.array = dispatch(COMMIT_CONFIDENCE, operands, record, stream, fusable).fused
    return fused
