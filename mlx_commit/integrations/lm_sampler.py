"""A sampler for ``mlx_lm.generate(sampler=...)`` that never sorts the vocabulary."""

from collections.abc import Callable

import mlx.core as mx

from mlx_commit import active_backend
from mlx_commit.integrations.patching.host_draw import HostSampling, draw, greedy, row_settings
from mlx_commit.ops.arguments import integer, number
from mlx_commit.ops.drawing import next_key

_OP = "make_sampler"


def make_sampler(
    temp: float = 0.0,
    top_p: float = 0.0,
    min_p: float = 0.0,
    min_tokens_to_keep: int = 1,
    top_k: int = 0,
    xtc_probability: float = 0.0,
    xtc_threshold: float = 0.1,
    xtc_special_tokens: list[int] | None = None,
) -> Callable[[mx.array], mx.array]:
    """Stand in for ``mlx_lm.sample_utils.make_sampler``: same arguments, same distribution.

    As in mlx-lm, and unlike in ``token_stats``, each filter judges the whole distribution before
    the temperature, and ``top_p=0`` is off. ``top_k`` keeps the lowest ids in a tie.
    Above 256, ``top_k`` and ``min_tokens_to_keep`` cost a sort. XTC is not fused: with
    ``xtc_probability`` above 0 this returns mlx-lm's own sampler. A ``top_k`` beyond the vocabulary
    keeps everything.

    Returns:
        A function from logits or log-probabilities, ``[..., vocab]``, to uint32 token ids.
    """
    number(_OP, "temp", temp, 0)
    number(_OP, "top_p", top_p, 0)
    number(_OP, "min_p", min_p, 0, 1)
    integer(_OP, "min_tokens_to_keep", min_tokens_to_keep, 1)
    top_k = max(integer(_OP, "top_k", top_k, -1), 0)
    if temp == 0:
        return _greedy
    if number(_OP, "xtc_probability", xtc_probability, 0, 1):
        from mlx_lm.sample_utils import make_sampler as make_unfused_sampler

        xtc = xtc_probability, xtc_threshold, xtc_special_tokens
        return make_unfused_sampler(  # type: ignore[no-any-return]
            temp, top_p, min_p, min_tokens_to_keep, top_k, *xtc
        )

    def sample(logits: mx.array) -> mx.array:
        vocab = logits.shape[-1] if logits.ndim else 0
        counts = top_k if top_k < vocab else 0, min(min_tokens_to_keep, vocab)
        request = HostSampling(temp, top_p if 0 < top_p < 1 else 1.0, min_p, *counts)
        return draw(logits, row_settings((request,)), next_key())

    return sample


def _greedy(logits: mx.array) -> mx.array:
    # Off the CPU, MLX's own argmax does less work.
    return greedy(logits) if active_backend() == "cpu" else mx.argmax(logits, axis=-1)
