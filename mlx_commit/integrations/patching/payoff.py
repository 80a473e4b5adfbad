"""Where our kernels beat a host's code. Asked at each call, since a thread may switch backends."""

import mlx.core as mx

from mlx_commit import active_backend
from mlx_commit.backends import native
from mlx_commit.backends.choice import FALLBACK
from mlx_commit.contract.settings import LOGIT_TYPES


def is_fused() -> bool:
    """The pure-MLX ops do more work than the functions that they would replace."""
    return active_backend() != FALLBACK


def is_fused_under_vmap() -> bool:
    """Without its lazy primitive, the CPU backend leaves traced calls to pure MLX."""
    return active_backend() != "cpu" or native.primitive().module is not None


def beats_a_reduction() -> bool:
    """On a GPU, MLX's argmax, logsumexp or softcap is one kernel that does no more than ours."""
    return active_backend() == "cpu"


def can_read(logits: mx.array) -> bool:
    return logits.dtype in LOGIT_TYPES and logits.ndim > 0
