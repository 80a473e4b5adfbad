"""Where our kernels beat a host's code. Asked at each call, since a thread may switch backends."""

from contextvars import ContextVar

import mlx.core as mx

from mlx_commit import active_backend
from mlx_commit.backends.choice import FALLBACK
from mlx_commit.contract.constants import LOGIT_TYPES
from mlx_commit.integrations.patching.hook import Declined, Hook
from mlx_commit.integrations.patching.host_draw import MOST_TOP_TOKENS

NO_BACKEND = Declined("want of a fused backend")
PLAIN_ARGMAX = Declined("a greedy token, where MLX's argmax is as fast")
PLAIN_DRAW = Declined("a draw without top_p or top_k, which MLX makes as fast on a GPU")
ODD_INPUT = Declined("a setting out of range, or logits that we cannot read")
TOO_MANY = Declined(f"more than {MOST_TOP_TOKENS} top tokens")

# During a trial, the only hooks that serve. They serve whether it pays or not.
on_trial: ContextVar[tuple[Hook, ...] | None] = ContextVar("on_trial", default=None)


def is_fused() -> bool:
    """The pure-MLX ops do more work than the functions that they would replace."""
    return active_backend() != FALLBACK or on_trial.get() is not None


def beats_a_reduction() -> bool:
    """On a GPU, MLX's argmax, logsumexp, softcap or plain draw is no more work than ours.

    Ours would cost Python more time to build, and the model's next step waits for that.
    """
    return active_backend() == "cpu" or on_trial.get() is not None


def can_read(logits: mx.array) -> bool:
    return logits.dtype in LOGIT_TYPES and logits.ndim > 0 and logits.size > 0
