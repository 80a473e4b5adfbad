"""Compiling and checking every GPU kernel that a patched server can launch.

A request may name any model, and the type of a model's logits is known only once it runs. So the
kernels are made for all three types.
"""

from collections.abc import Collection, Iterator
from itertools import product
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from mlx_commit import expected_embedding, top_tokens
from mlx_commit.contract.constants import LOGIT_TYPES
from mlx_commit.integrations.patching import host_draw
from mlx_commit.integrations.patching.host_draw import HostSampling, row_settings
from mlx_commit.integrations.patching.verifier import Verifier
from mlx_commit.integrations.patching.vlm.diffusion_gemma import (
    confidence_transfer_mask,
    entropy_transfer_mask,
    token_probability,
)

_SIZE = 64  # of the vocabulary, and of a table's rows


def warm_up_parts(parts: Collection[str], sparse: bool = False) -> None:
    """For a patch of these parts, with or without sparse self-conditioning."""
    for dtype in LOGIT_TYPES:
        mx.eval([*_sampling(dtype)])
        if "diffusion_gemma" in parts:
            mx.eval([*_diffusion_gemma(dtype, sparse)])


def _sampling(dtype: mx.Dtype) -> Iterator[Any]:
    logits, key = mx.zeros((2, _SIZE), dtype), mx.random.key(0)
    requests = HostSampling(1.0, top_p=0.9), HostSampling(1.0, top_k=2)
    yield host_draw.draw(logits, row_settings(requests), key[None])
    yield top_tokens(logits, 1)
    verifier = Verifier(requests[0], key)
    for drafters_type in LOGIT_TYPES:
        drafts = verifier.draft(logits[:1].astype(drafters_type))
        yield verifier.verify(logits[None], drafts[None])
    yield verifier.verify(logits[None], drafts[None].astype(mx.int32), as_drawn=False)


def _diffusion_gemma(dtype: mx.Dtype, sparse: bool) -> Iterator[Any]:
    scores = mx.zeros((1, _SIZE))
    yield confidence_transfer_mask(scores, scores == 0, 0.5), entropy_transfer_mask(scores, 0.5)
    yield token_probability(scores, mx.zeros(1, mx.int64))  # Some processors give such ids.
    dense = mx.zeros((_SIZE, _SIZE), dtype)
    packed = dict(zip(("weight", "scales", "biases"), mx.quantize(dense, _SIZE, 8), strict=True))
    tables = dense, SimpleNamespace(**packed, group_size=_SIZE, bits=8, mode="affine")
    for logits, table in product((scores, scores.astype(dtype)), tables):
        yield expected_embedding(logits, table)
        if sparse:
            yield expected_embedding(logits, table, resolution=1)
