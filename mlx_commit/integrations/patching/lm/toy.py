"""A toy model for the trials that run mlx-lm's loops. It has no weights, and never a near tie."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import mlx.core as mx

from mlx_commit.integrations.patching import trials

# Of uneven lengths, and each with something for a lookup to find.
PROMPTS = (0, 1, 2, 3, 4, 5, 6, 7, 0, 1), (3, 4, 5, 3, 4), (6, 7, 6)


class ToyModel:
    """Counts upwards, but skips ahead where the sum of all its tokens is a multiple of ``period``.

    It reads that sum from its KV cache, so an entry too many or too few changes the text. A model
    with another period makes a drafter that is often right.
    """

    layers = (None,)  # The host makes a cache for each.

    def __init__(self, period: int = 5) -> None:
        self._period = period

    def __call__(self, inputs: mx.array, cache: Sequence[Any]) -> mx.array:
        from mlx_lm.models.base import create_attention_mask

        ids = inputs.astype(mx.int32)
        visible = create_attention_mask(ids, cache[0], return_array=True)
        entries = (ids + 1).astype(mx.float32)[:, None, :, None]
        seen = cache[0].update_and_fetch(entries, entries)[1].swapaxes(-1, -2)
        sums = (seen if visible is None else seen * visible).sum(axis=-1)[:, 0]
        return trials.logits_favouring(ids + mx.where(sums % self._period, 1, 3))


def run_batch(lengths: Iterable[int], **by_row: Any) -> list[list[int]]:
    """The tokens that ``BatchGenerator`` gives each prompt. ``by_row`` is for its ``insert``."""
    from mlx_lm.generate import BatchGenerator

    # The last request joins a batch that is under way.
    with closing(BatchGenerator(ToyModel(), prefill_batch_size=len(PROMPTS) - 1)) as batch:
        uids = batch.insert([list(x) for x in PROMPTS], list(lengths), **by_row)
        tokens: dict[int, list[int]] = {uid: [] for uid in uids}
        while responses := batch.next_generated():
            for response in responses:
                tokens[response.uid].append(response.token)
    return list(tokens.values())
