"""DiffusionGemma's softcap. On Linux, MLX's scalar tanh costs a third of the head's matmul."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from mlx_commit.backends.dispatch import dispatch
from mlx_commit.contract.capping import CAP_LOGITS, Cap
from mlx_commit.integrations.patching import trials
from mlx_commit.integrations.patching.hook import Declined, Function, Hook
from mlx_commit.integrations.patching.payoff import beats_a_reduction


class _WithOurSoftcap:
    """The model as the host's method sees it, so that the model itself is never changed."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _softcap(self, logits: mx.array) -> Any:
        cap = Cap(self._model.final_logit_softcapping)
        return dispatch(CAP_LOGITS, CAP_LOGITS.Operands(logits=logits), cap, None).capped


def decoder_logits(original: Function, /, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not beats_a_reduction():
        return Declined("a softcap, which MLX computes as fast on a GPU")
    return original(_WithOurSoftcap(self), *args, **kwargs)


def _try(logits_of: Function) -> Iterator[mx.array]:
    from mlx_vlm.models.diffusion_gemma.language import make_compiled_softcap

    def decoder(hidden: mx.array, **_: Any) -> mx.array:
        return hidden

    vars(decoder)["embed_tokens"] = SimpleNamespace(as_linear=lambda hidden: 3 * hidden)
    model = SimpleNamespace(
        model=SimpleNamespace(decoder=decoder),
        prefers_logits_self_conditioning=False,
        final_logit_softcapping=5.0,
        _softcap=make_compiled_softcap(5.0),
    )
    yield logits_of(model, trials.logprobs()[None])


# It rounds otherwise than the host's, so only the sparse mode, which is not exact anyway, uses it.
HOOKS = (
    Hook(
        "mlx_vlm.models.diffusion_gemma.diffusion_gemma:Model.diffusion_decoder_logits",
        decoder_logits,
        _try,
        wraps=True,
        optional=True,
        gain="a faster softcap on a CPU",
    ),
)
