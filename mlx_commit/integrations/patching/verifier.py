"""Block verification for a host's speculative loop, which keeps drafts while two draws agree."""

import mlx.core as mx

from mlx_commit.backends.tracing import traced
from mlx_commit.contract.logits import TOKEN_STATS
from mlx_commit.integrations.patching.host_draw import (
    HostRows,
    HostSampling,
    distribution,
    draw,
    row_settings,
)
from mlx_commit.ops.drafts import verified


class Verifier:
    """Draws a round's drafts, and remembers their distributions until the target's are known."""

    def __init__(self, request: HostSampling, key: mx.array) -> None:
        self._rows = row_settings((request,))
        # Keys of its own: mlx-vlm rewinds the random state, and no key may serve twice.
        self._key = key
        self.drafts: list[mx.array] = []  # [rows, positions] for each call of this round
        self.draft_logits: list[mx.array] = []

    def draft(self, logits: mx.array) -> mx.array:
        ids = draw(logits, self._rows, self._next_key())
        rows = len(logits) if logits.ndim > 1 else 1
        self.drafts.append(ids.reshape(rows, -1))
        self.draft_logits.append(logits.reshape(rows, -1, logits.shape[-1]))
        return ids

    def verify(self, logits: mx.array, drafts: mx.array, as_drawn: bool = True) -> mx.array:
        """End the round. The tokens, ``[batch, n + 1]``, equal the drafts as far as those are kept.

        Unless they are ``as_drawn`` by :meth:`draft`, the drafts count as certain.
        """
        drawn_from = None
        if as_drawn:
            drawn_from = mx.concatenate(self.draft_logits, axis=1).reshape(*drafts.shape, -1)
        self.drafts, self.draft_logits = [], []
        return _verified(logits, drafts, drawn_from, self._rows, self._next_key(), self._next_key())

    def _next_key(self) -> mx.array:
        keys = mx.random.split(self._key)
        self._key = keys[0]
        return keys[1:]


@traced
def _verified(
    logits: mx.array,
    drafts: mx.array,
    draft_logits: mx.array | None,
    rows: HostRows,
    key: mx.array,
    spare_key: mx.array,
) -> mx.array:
    target = distribution(logits, rows, masks=False)
    drafter = None if draft_logits is None else distribution(draft_logits, rows, masks=False)
    ids, lengths = verified(target, drafts, drafter, key, method="block")
    # The host reads on past a row's length if that ends at an unusable position.
    spare = target.launch(TOKEN_STATS, keys=spare_key).sampled_ids
    return mx.where(mx.arange(ids.shape[1]) < lengths[:, None], ids, spare).astype(mx.uint32)
