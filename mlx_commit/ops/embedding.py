"""The expected embedding, which a diffusion model feeds back to itself at every step."""

from typing import Any, Unpack

import mlx.core as mx

from ..backends.streams import StreamOrDevice, on_stream
from ..contract.constants import LOGIT_TYPES
from ..contract.embedding import PICK_TOKENS
from ..contract.logits import TOKEN_PROBABILITIES
from . import sharded
from .arguments import integer
from .distribution import Distribution, shaped_like
from .options import Options, lists_options
from .tables import Table


@lists_options
def expected_embedding(
    logits: mx.array,
    table: Any,
    *,
    resolution: int | None = None,
    group: mx.distributed.Group | None = None,
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> mx.array:
    """``softmax(logits) @ table``, as ``[..., dim]`` in the table's float type.

    The sparse form lines the unlikely tokens up by id, and cuts their total probability into equal
    parts of about ``1 / resolution``. The token in the middle of each part stands in for that part.
    So unlikely tokens keep their total weight, which a top-k would drop, and nothing is random.

    Args:
        logits: ``[..., vocab]``.
        table: An array ``[vocab, dim]``, or an MLX embedding or linear layer, quantised or not.
        resolution: With ``N``, read at most about ``N`` rows of the table for each position. Every
            token of probability at least ``1 / N`` keeps its weight, and the rest of the mass is
            carried by one token for each ``1 / N`` of it. The result is exact all the same if
            ``N`` is not below the vocabulary, or a quantisation is not affine with 4 or 8 bits.
        group: The ranks over which both the logits and the table's rows are sharded.
        options: See :class:`Options`.
    """
    op = "expected_embedding"
    source = Distribution.of(op, logits, options, stream, sharded=group is not None)
    rows = Table.of(op, table, logits.shape[-1])
    if resolution is not None:
        integer(op, "resolution", resolution, 1)
        if resolution >= logits.shape[-1] or not rows.has_fused_rows:
            resolution = None
    if group is not None:
        sharded.check_filters(op, source)

    if group is None or not logits.size:
        result = _weighted_rows(source.ready(), rows, resolution, None)
    else:
        with on_stream(stream):
            shard = sharded.Shard.of(source, group)
            own = _weighted_rows(shard.source, rows, resolution, shard.share())
            result = mx.distributed.all_sum(own, group=group)
    return shaped_like(logits, result.astype(rows.dtype, stream=stream), stream)


def _weighted_rows(
    source: Distribution, rows: Table, resolution: int | None, share: mx.array | None
) -> mx.array:
    """`share` is a shard's part of the mass. Where that is 0, its own distribution is unusable."""
    if resolution is not None:
        picks = source.launch(PICK_TOKENS, resolution=resolution, share=share)
        return rows.sum_of_rows(picks, source.stream)
    found = source.launch(TOKEN_PROBABILITIES, output_type=LOGIT_TYPES.index(rows.dtype))
    product = rows.product(found.probabilities, source.stream)
    if share is None:
        return product
    return mx.where(mx.equal(share, 0)[..., None], 0, product * share[..., None])
