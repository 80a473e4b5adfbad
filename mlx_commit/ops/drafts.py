"""Speculative sampling: how many drafted tokens to keep, so that they follow the target."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import mlx.core as mx

from ..backends.dispatch import dispatch
from ..backends.streams import StreamOrDevice, on_stream
from ..contract.drafts import DRAFT_LENGTHS, SETTLE_DRAFTS
from ..contract.logits import TOKEN_STATS
from ..contract.settings import LOGIT_TYPES, Selection
from .arguments import all_integers, describe, require_shape, stop_ids_by_row
from .distribution import Distribution
from .drawing import checked_keys
from .options import Options, lists_options

# An attempt reads one tile. All of them fail at about one position in a hundred, at worst.
_ATTEMPTS = 32
_OP = "verify_drafts"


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
    key: mx.array | None = None,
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
        draft_logits: ``[batch, n, vocab]``, from which the drafts were drawn under these options.
            Without them, a draft counts as certain.
        key: As in :func:`token_stats`. It must not be the key that drew the drafts.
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
    batch, positions, vocab = target_logits.shape
    require_shape(_OP, "draft_ids", draft_ids, (batch, positions - 1))
    if draft_ids.size and not all_integers(draft_ids):
        raise ValueError(f"[{_OP}] draft_ids must be integers, not {draft_ids.dtype}.")
    require_shape(_OP, "draft_logits", draft_logits, (batch, positions - 1, vocab), optional=True)
    if draft_logits is not None and draft_logits.dtype not in LOGIT_TYPES:
        raise ValueError(f"[{_OP}] draft_logits must be floats, not {draft_logits.dtype}.")
    stop_ids = stop_ids_by_row(_OP, stop_token_ids, batch, stream)
    keys = checked_keys(_OP, target, key)

    drafts = draft_ids if draft_ids.size else None
    edited, drafter = target.edited(), {}
    if drafts is not None and draft_logits is not None and keys is not None:
        drafter = _drafter(target, edited, draft_logits)
    token_ids = (
        edited.cut()
        .launch(SETTLE_DRAFTS, keys=keys, draft_ids=drafts, attempts=_ATTEMPTS, **drafter)
        .token_ids
    )
    operands = DRAFT_LENGTHS.Operands(token_ids=token_ids, draft_ids=drafts, stop_ids=stop_ids)
    return VerifiedDrafts(token_ids, dispatch(DRAFT_LENGTHS, operands, Selection(), stream).lengths)


def _drafter(target: Distribution, edited: Distribution, logits: mx.array) -> dict[str, Any]:
    """The operands that describe the drafter's distribution."""
    source = edited.changed(logits=logits)
    if by_position := [
        name for name, x in target.arrays.items() if x.ndim > 2 and name != "logits"
    ]:
        with on_stream(target.stream):
            shorter = {name: target[name][:, :-1] for name in by_position}
        source = target.changed(logits=logits, **shorter).edited()
    source = source.cut()
    found = source.launch(TOKEN_STATS)
    return {
        "draft_logits": logits,
        "draft_peak": found.peak,
        "draft_confidence": found.greedy_confidence,
        "draft_cutoff": source["cutoff"],
    }
