"""mlx-vlm's speculative rounds: verified where a DFlash drafter samples, and else left its draw.

In the host's rounds the drafter and the target draw with the same key, and a draft is kept if the
two agree. MLX's draw gives each token its own noise, so two similar distributions mostly do agree.
Ours needs far less noise, and would keep fewer drafts: that costs more than a faster draw saves.
"""

from functools import partial
from typing import Any

import mlx.core as mx

from mlx_commit.integrations.patching import payoff, samplers, swaps
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.host_draw import HostSampling
from mlx_commit.integrations.patching.sampling import shares_noise
from mlx_commit.integrations.patching.verifier import Verifier
from mlx_commit.integrations.patching.vlm import sampling as vlm_sampling
from mlx_commit.ops.drawing import next_key

_WALK = "mlx_vlm.speculative.dflash:_sample_dflash_target_walk"


class _SharingNoise:
    """A sampler during whose calls, and those of its methods, ``shares_noise`` is set."""

    def __init__(self, sampler: Function) -> None:
        self._sampler = sampler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call_sharing_noise(self._sampler, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_sampler"), name)
        return partial(_call_sharing_noise, value) if callable(value) else value


def _call_sharing_noise(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = shares_noise.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        shares_noise.reset(token)


class _DraftSampler:
    """A sampler that only the drafter calls: :func:`walk` makes the target's draws."""

    def __init__(self, theirs: Function, request: HostSampling, key: mx.array) -> None:
        self._theirs, self._top_k = theirs, request.top_k
        self.verifier = Verifier(request, key)

    def serves(self, logits: mx.array) -> bool:
        fits = payoff.can_read(logits) and self._top_k < logits.shape[-1]
        return fits and _WALK in swaps.installed() and payoff.is_fused()

    def __call__(self, logits: mx.array) -> Any:
        return self.verifier.draft(logits) if self.serves(logits) else self._theirs(logits)


def start_rounds(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    sampler = kwargs.get("sampler")
    if not callable(sampler):
        return NotImplemented
    verifies = kwargs.get("draft_kind") == "dflash" and _WALK in swaps.installed()
    ours = (verifies and _drafting(sampler)) or _SharingNoise(sampler)
    return original(*args, **kwargs | {"sampler": ours})


def _drafting(sampler: Any) -> _DraftSampler | None:
    from mlx_vlm.server import generation as server

    if (request := samplers.settings_of(sampler)) and request.temperature:
        return _DraftSampler(sampler, request, next_key()[0])
    if not (request := vlm_sampling.seeded_settings(sampler)):
        return None
    # In the host's rounds a seed gives one text in any batch. Verified tokens depend on the size
    # of each round, which depends on the batch.
    if isinstance(sampler, server._PositionedTargetSampler) and sampler.seed != server.DEFAULT_SEED:
        return None
    return _DraftSampler(sampler, request, mx.random.key(sampler.seed % 2**64))


def walk(
    logits: mx.array,
    draft_tokens: mx.array,
    sampler: Function,
    budgets: list[int],
    *,
    row_ids: list[int],
    base_positions: list[int],
) -> Any:
    from mlx_vlm.speculative.common import _speculative_walk_batch

    if not (isinstance(sampler, _DraftSampler) and sampler.serves(logits)):
        return NotImplemented
    verifier = sampler.verifier
    # Some drafters choose without the sampler, and some draw from a vocabulary of their own.
    as_drawn = {x.shape[-1] for x in verifier.draft_logits} == {logits.shape[-1]} and bool(
        mx.array_equal(mx.concatenate(verifier.drafts, axis=1).flatten(), draft_tokens.flatten())
    )
    tokens = verifier.verify(logits, draft_tokens, as_drawn)
    return _speculative_walk_batch(draft_tokens, tokens, budgets)


_STARTS = "run_speculative_rounds", "run_speculative_server_rounds", "make_speculative_batch"
HOOKS = (
    *(
        Hook(
            f"mlx_vlm.speculative.utils:{x}", start_rounds, wraps=True, optional=True, counted=False
        )
        for x in _STARTS
    ),
    Hook(
        _WALK,
        walk,
        fingerprints={
            _WALK: "b3c970a7d487626c",
            "mlx_vlm.speculative.common:_speculative_walk_batch": "7af5bc5715fcb9da",
        },
        needs=vlm_sampling.MAKE_SAMPLER,
        optional=True,
    ),
)
