"""mlx-vlm's speculative rounds: verified where a DFlash drafter samples, and else left its draw.

In the host's rounds the drafter and the target draw with the same key, and a draft is kept if the
two agree. MLX's draw gives each token its own noise, so two similar distributions mostly do agree.
Ours needs far less noise, and would keep fewer drafts: that costs more than a faster draw saves.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_commit.integrations.patching import payoff, samplers, swaps, trials
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.host_draw import HostSampling
from mlx_commit.integrations.patching.sampling import shares_noise
from mlx_commit.integrations.patching.verifier import Verifier
from mlx_commit.integrations.patching.vlm import sampling as vlm_sampling
from mlx_commit.integrations.patching.vlm import toy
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
    """Rounds that requests share, where a seeded sampler keeps the host's method.

    That gives a seed one text in any batch. Verified tokens depend on the size of each round, which
    depends on the batch. The server seeds every request, with 0 if it names no seed.
    """
    return _start(original, args, kwargs, _unseeded)


def start_lone_rounds(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The rounds of one call of ``generate_step``, which no other request can join."""
    return _start(original, args, kwargs, lambda sampler: _unseeded(sampler) or _seeded(sampler))


def _start(original: Function, args: Any, kwargs: dict[str, Any], drafting: Function) -> Any:
    if not callable(sampler := kwargs.get("sampler")):
        return NotImplemented
    verifies = kwargs.get("draft_kind") == "dflash" and _WALK in swaps.installed()
    ours = (verifies and drafting(sampler)) or _SharingNoise(sampler)
    return original(*args, **kwargs | {"sampler": ours})


def _unseeded(sampler: Any) -> _DraftSampler | None:
    request = samplers.settings_of(sampler)
    if request is None or not request.temperature:
        return None
    return _DraftSampler(sampler, request, next_key()[0])


def _seeded(sampler: Any) -> _DraftSampler | None:
    request = vlm_sampling.seeded_settings(sampler)
    return request and _DraftSampler(sampler, request, mx.random.key(sampler.seed % 2**64))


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


def _try_start(run: Function, start: Function) -> Iterator[Any]:
    """With the host's own noise, the very same tokens must come."""
    from mlx_vlm.generate.ar import _PositionedTargetSampler

    yield run(start, _PositionedTargetSampler(temperature=0.5, top_p=1.0, seed=1))


def _try_walk(walk: Function) -> Iterator[Any]:
    from mlx_vlm.sample_utils import make_sampler
    from mlx_vlm.speculative import utils

    for name, (_, run) in _STARTS.items():
        yield run(getattr(utils, name), make_sampler(2.0, top_k=1))
    # Whatever was drafted, the first token follows the target.
    logits = mx.stack([trials.repeated()] * 2, axis=1)
    sampler = _DraftSampler(make_sampler(1.0), HostSampling(1.0), mx.random.key(1))
    zeros = [0] * len(logits)
    places = {"row_ids": zeros, "base_positions": zeros}
    _, tokens = walk(logits, mx.array(zeros)[:, None], sampler, [1] * len(logits), **places)
    yield trials.TrialDraws(mx.array(tokens))


_STARTS = {
    "run_speculative_rounds": (start_lone_rounds, toy.alone),
    "run_speculative_server_rounds": (start_rounds, toy.in_rounds),
    "make_speculative_batch": (start_rounds, toy.in_steps),
}
_START_HOOKS = tuple(
    Hook(
        f"mlx_vlm.speculative.utils:{name}",
        start,
        partial(_try_start, run),
        wraps=True,
        optional=True,
        gain="some of the drafts that such rounds keep above temperature 0",
        counted=False,
    )
    for name, (start, run) in _STARTS.items()
)
HOOKS = (
    *_START_HOOKS,
    Hook(
        _WALK,
        walk,
        _try_walk,
        needs=(vlm_sampling.MAKE_SAMPLER, *_START_HOOKS),
        optional=True,
        gain="block verification, which keeps more of a DFlash drafter's tokens",
    ),
)
