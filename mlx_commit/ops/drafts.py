"""Speculative sampling: how many drafted tokens to keep, so that they follow the target."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack

import mlx.core as mx

from ..backends.streams import StreamOrDevice
from ..contract.constants import INT32_MAX, LOGIT_TYPES
from ..contract.drafts import DRAFT_LENGTHS, SETTLE_BLOCKS, SETTLE_DRAFTS
from ..contract.logits import TOKEN_STATS
from ..contract.schema import Kernel, Results
from .arguments import all_integers, by_row, describe, integer, require_shape, stop_ids_by_row
from .distribution import Distribution
from .drawing import checked_keys
from .options import Number, Options, checked_temperature, lists_options

# An attempt reads one tile. All of them fail at about one position in a hundred, at worst.
_ATTEMPTS = 32
_OP = "verify_drafts"
_METHODS = {"token": SETTLE_DRAFTS, "block": SETTLE_BLOCKS}


class VerifiedDrafts(NamedTuple):
    """Row ``b`` commits ``token_ids[b, :lengths[b]]``. Both are int32."""

    token_ids: mx.array
    lengths: mx.array


@lists_options
def verify_drafts(
    target_logits: mx.array,
    draft_ids: mx.array,
    draft_logits: mx.array | None = None,
    *,
    method: str = "token",
    key: mx.array | None = None,
    draft_temperature: Number | None = None,
    max_length: int | mx.array | None = None,
    stop_token_ids: Sequence[int] | mx.array = (),
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> VerifiedDrafts:
    """Keep a prefix of each row's drafts and add one token, so that all follow the target exactly.

    A draft is kept with probability ``min(1, p / q)``, where the target gives it ``p`` and the
    drafter gave it ``q``. The first that is not kept is redrawn from ``max(p - q, 0)``, and a row
    that keeps all draws one more. A row also ends after a stop token, and before a position whose
    target logits are unusable.

    Args:
        target_logits: ``[batch, n + 1, vocab]``.
        draft_ids: ``[batch, n]``. An id of -1 ends that row's drafts.
        draft_logits: ``[batch, n, draft vocab]``, from which the drafts were drawn under these
            options. A token that one vocabulary lacks has probability 0 there. Without them, a
            draft counts as certain.
        method: "token" judges one draft at a time, as above. "block" judges whole prefixes (Sun
            and others, 2024). It is exact too, and on average keeps at least as many.
        key: As in :func:`token_stats`. It may be the key that drew the drafts.
        draft_temperature: That of the drafts, if it was not ``temperature``. 0 is greedy.
        max_length: The most tokens that a row may commit.
        stop_token_ids: A list for all rows, or an array ``[batch, n]`` padded with -1.
        options: See :class:`Options`. They apply to both models' logits.
    """
    if (
        not isinstance(target_logits, mx.array)
        or target_logits.ndim != 3
        or not target_logits.shape[1]
    ):
        raise ValueError(
            f"[{_OP}] target_logits must be an mx.array [batch, n + 1, vocab], "
            f"not {describe(target_logits)}."
        )
    target = Distribution.of(_OP, target_logits, options, stream)
    batch, positions, _ = target_logits.shape
    require_shape(_OP, "draft_ids", draft_ids, (batch, positions - 1))
    if draft_ids.size and not all_integers(draft_ids):
        raise ValueError(f"[{_OP}] draft_ids must be integers, not {draft_ids.dtype}.")
    if draft_logits is not None:
        _check_draft_logits(draft_logits, draft_ids.shape)
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f'[{_OP}] method must be "token" or "block", not {method!r}.')
    if draft_temperature is not None:
        name = "draft_temperature"
        draft_temperature = checked_temperature(_OP, name, draft_temperature, batch, stream)
    if isinstance(max_length, mx.array):
        max_length = by_row(_OP, "max_length", max_length, batch, stream, integers=True)
    elif max_length is not None:
        max_length = min(integer(_OP, "max_length", max_length, 0), positions)
    stop_ids = stop_ids_by_row(_OP, stop_token_ids, batch, stream)
    keys = checked_keys(_OP, target, key)

    if not draft_ids.size or draft_logits is None or keys is None:
        target, drafter = target.filtered(), None
    else:
        target, drafter = _both(target, draft_logits, draft_temperature, options.get("top_k"))
    return verified(
        target,
        draft_ids,
        drafter,
        keys,
        method=method,
        stop_ids=stop_ids,
        max_length=max_length,
        draft_temperature=draft_temperature,
    )


def verified(
    target: Distribution,
    draft_ids: mx.array,
    drafter: Distribution | None,
    keys: mx.array | None,
    *,
    method: str = "token",
    stop_ids: mx.array | None = None,
    max_length: int | mx.array | None = None,
    draft_temperature: Number | None = None,
) -> VerifiedDrafts:
    """`verify_drafts` of distributions whose filters have become cutoffs. It checks nothing.

    Each has its own logits, temperature and cutoff. They must share their edits and softcap.
    Without a drafter, ``draft_temperature`` only makes a row unusable if it is out of range.
    """
    drafts = draft_ids if draft_ids.size else None
    target = target.changed(keys=keys, draft_ids=drafts, attempts=_ATTEMPTS)
    target = target.changed(draft_vocab=0, draft_temperature=0.0)
    if draft_temperature is not None:
        target = target.changed(draft_temperature=draft_temperature)
    settled = _settled(Distribution.launch_fused, _METHODS[method], target, drafter)
    if settled is None:  # The drafter's peak, like a cutoff, is only for the backend that found it.
        drafter = None if drafter is None else drafter.in_pure_mlx()
        settled = _settled(Distribution.launch, _METHODS[method], target.in_pure_mlx(), drafter)
    token_ids = settled.token_ids
    target = target.changed(token_ids=token_ids, stop_ids=stop_ids, max_length=INT32_MAX)
    if max_length is not None:
        target = target.changed(max_length=max_length)
    return VerifiedDrafts(token_ids, target.launch(DRAFT_LENGTHS).lengths)


def _settled(
    launch: Callable[[Distribution, Kernel], Results],
    kernel: Kernel,
    target: Distribution,
    drafter: Distribution | None,
) -> Results:
    """None if `launch` gives that."""
    if drafter is None:
        return launch(target, kernel)
    if (found := launch(drafter, TOKEN_STATS)) is None:
        return None
    described = target.changed(
        draft_logits=drafter.logits,
        draft_vocab=drafter.logits.shape[-1],
        draft_temperature=drafter["temperature"],
        draft_peak=found.peak,
        draft_confidence=found.greedy_confidence,
        draft_cutoff=drafter["cutoff"],
    )
    return launch(described, kernel)


def _check_draft_logits(logits: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(logits, mx.array) or logits.shape[:-1] != shape or not logits.shape[-1]:
        raise ValueError(
            f"[{_OP}] draft_logits must be an mx.array of shape ({shape[0]}, {shape[1]}, vocab), "
            f"not {describe(logits)}."
        )
    if logits.dtype not in LOGIT_TYPES:
        raise ValueError(f"[{_OP}] draft_logits must be floats, not {logits.dtype}.")


def _both(
    target: Distribution, logits: mx.array, temperature: Number | None, top_k: Any
) -> tuple[Distribution, Distribution | None]:
    """The target and the drafter, ready for `verified`. A greedy drafter needs no description."""
    if not isinstance(temperature, mx.array) and temperature == 0:
        return target.filtered(), None
    vocab, draft_vocab = target["vocab"], logits.shape[-1]
    # The edits cover both vocabularies, so that the same ones serve both.
    wide = target.changed(vocab=max(vocab, draft_vocab))
    edited = drafter = wide.edited()
    if by_position := [name for name, x in wide.arrays.items() if x.ndim > 2 and name != "logits"]:
        shorter = {
            name: mx.split(wide[name], [logits.shape[1]], 1, stream=wide.stream)[0]
            for name in by_position
        }
        drafter = wide.changed(**shorter).edited()
    drafter = drafter.changed(logits=logits, vocab=draft_vocab)
    if temperature is not None:
        drafter = drafter.changed(temperature=temperature)
    if top_k is not None and not isinstance(top_k, mx.array):
        drafter = drafter.changed(top_k=int(top_k) if top_k < draft_vocab else 0)
    return edited.changed(vocab=vocab).cut(), drafter.cut()
