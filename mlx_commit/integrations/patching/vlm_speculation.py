"""Keep mlx-vlm's own draw, after our filters, in its speculative rounds.

There the drafter and the target draw with the same key, and a draft is kept if the two agree.
MLX's draw gives each token its own noise, so two similar distributions mostly do agree. Ours needs
far less noise, and would keep fewer drafts: that costs more than a faster draw saves.
"""

from contextvars import ContextVar
from functools import partial
from typing import Any

from mlx_commit.integrations.patching.hook import Function, Hook

_shares_noise = ContextVar("shares_noise", default=False)


def shares_noise() -> bool:
    """Whether the sampler that is running was called by a speculative round."""
    return _shares_noise.get()


class _SpeculativeSampler:
    """A sampler during whose calls, and those of its methods, :func:`shares_noise` is true."""

    def __init__(self, sampler: Function) -> None:
        self._sampler = sampler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call_sharing_noise(self._sampler, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_sampler"), name)
        return partial(_call_sharing_noise, value) if callable(value) else value


def _call_sharing_noise(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = _shares_noise.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _shares_noise.reset(token)


def start_rounds(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if callable(kwargs.get("sampler")):
        kwargs["sampler"] = _SpeculativeSampler(kwargs["sampler"])
    return original(*args, **kwargs)


HOOKS = tuple(
    Hook(f"mlx_vlm.speculative.utils:{name}", start_rounds, wraps=True, optional=True)
    for name in (
        "run_speculative_rounds",
        "run_speculative_server_rounds",
        "make_speculative_batch",
    )
)
