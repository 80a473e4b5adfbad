"""The helpers of DiffusionGemma's loop, with the host's argument names."""

import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from contextvars import ContextVar
from typing import Any

import mlx.core as mx

from mlx_commit import EntropyBound, Proposal, Threshold, TokenStats, token_stats
from mlx_commit.integrations.patching import payoff, trials
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.vlm.sampling import LOWEST_TEMPERATURE


class _StepMemo:
    """The statistics of the logits that a denoising step is working on, kept while those live."""

    def __init__(self) -> None:
        self._entry: tuple[weakref.ref[mx.array], TokenStats, mx.array | None] | None = None

    def remember(self, logits: mx.array, stats: TokenStats, ids: mx.array | None) -> None:
        # Statistics that were never evaluated hold the logits' buffer, so they go when it does.
        self._entry = weakref.ref(logits, self._forget), stats, ids

    def recall(self, logits: mx.array, ids: mx.array | None) -> TokenStats | None:
        if self._entry is None:
            return None
        known_logits, stats, known_ids = self._entry
        return stats if known_logits() is logits and (ids is None or ids is known_ids) else None

    def _forget(self, _: object) -> None:
        self._entry = None


# An array can be overwritten in place, so being the same object proves nothing in general. It does
# inside the host's loop, whose code is fingerprinted, and a memo is set only while that code runs.
_memo: ContextVar[_StepMemo | None] = ContextVar("step_memo", default=None)


def stream_generate(
    original: Callable[..., Generator[Any, None, None]], /, *args: Any, **kwargs: Any
) -> Generator[Any, None, None]:
    """Run the host's loop, with one ``token_stats`` call a step serving all the helpers below."""
    memo = _StepMemo()
    with closing(original(*args, **kwargs)) as results:
        while True:
            token = _memo.set(memo)
            try:
                result = next(results)
            except StopIteration:
                return
            finally:
                _memo.reset(token)
            yield result


def sample_canvas(
    processed_logits: mx.array,
    dtype: mx.Dtype,
    temperature: float,
    rng: Callable[[], mx.array] | None = None,
) -> Any:
    temperature = max(temperature, 0.0)
    if 0 < temperature < LOWEST_TEMPERATURE or not payoff.can_read(processed_logits):
        return payoff.ODD_INPUT
    if temperature == 0 and not payoff.beats_a_reduction():
        return payoff.PLAIN_ARGMAX
    stats = token_stats(
        processed_logits,
        temperature=temperature,
        score_temperature=None if temperature in (0, 1) else 1.0,
        key=rng() if rng is not None and temperature > 0 else None,
    )
    ids = stats.sampled_ids.astype(dtype)
    if memo := _memo.get():
        memo.remember(processed_logits, stats, ids)
    return ids


def token_probability(processed_logits: mx.array, token_ids: mx.array) -> Any:
    if not payoff.can_read(processed_logits):
        return payoff.ODD_INPUT
    return _step_stats(processed_logits, token_ids).sampled_confidence


def token_entropy(processed_logits: mx.array) -> Any:
    if not payoff.can_read(processed_logits):
        return payoff.ODD_INPUT
    return _step_stats(processed_logits, None).entropy


def _step_stats(logits: mx.array, ids: mx.array | None) -> TokenStats:
    memo = _memo.get()
    if memo and (known := memo.recall(logits, ids)):
        return known
    stats = token_stats(logits, temperature=0, token_ids=ids)
    if memo:
        memo.remember(logits, stats, ids)
    return stats


def confidence_transfer_mask(
    confidence: mx.array, unrevealed_mask: mx.array, threshold: float, *, force_all: bool = False
) -> mx.array:
    if force_all:
        return unrevealed_mask
    return Threshold(threshold)(Proposal(confidence=confidence), unrevealed_mask)


def entropy_transfer_mask(entropy: mx.array, entropy_bound: float) -> mx.array:
    return EntropyBound(entropy_bound)(Proposal(entropy=entropy))


def _try_sample(sample: Function) -> Iterator[Any]:
    yield sample(trials.logprobs()[None], mx.int64, 0.0)
    rng = trials.if_taken(sample, rng=lambda: mx.random.key(0))
    for temperature in (LOWEST_TEMPERATURE, 2.0):
        yield trials.TrialDraws(
            sample(trials.repeated(temperature)[None], mx.int32, temperature, **rng)
        )


def _try_probability(probability: Function) -> Iterator[mx.array]:
    yield probability(trials.logprobs()[None] + 1, mx.array([[1, 0, 6]]))


def _try_entropy(entropy: Function) -> Iterator[mx.array]:
    yield entropy(trials.logprobs()[None] + 1)


def _try_confidence_mask(accept: Function) -> Iterator[mx.array]:
    confidence = mx.array([[0.5, 0.75, 0.25, 0.875], [0.25, 0.375, 0.125, 0.875], [0.5, 1, 0, 0]])
    unrevealed = mx.array([[True, True, True, False]] * 2 + [[False] * 4])
    for force_all in (False, True):
        yield accept(confidence, unrevealed, 0.5, force_all=force_all)


def _try_entropy_mask(accept: Function) -> Iterator[mx.array]:
    for bound in (0.0, 0.375, 1.0):
        yield accept(mx.array([[0.5, 0.125, 2.0, 0.25], [3.0, 4.0, 1.0, 2.0]]), bound)


_LOOP = "mlx_vlm.generate.diffusion:"
HOOKS = (
    # Without this one the helpers still work, and each reads the logits for itself.
    Hook(
        _LOOP + "stream_diffusion_generate",
        stream_generate,
        fingerprints={
            _LOOP + "stream_diffusion_generate": "1e306b2905c0097f",
            _LOOP + "_diffusion_stable_and_confident": "48c6659e333603bb",
        },
        wraps=True,
        optional=True,
        gain="one reading of the logits for a whole step",
        counted=False,
    ),
    Hook(_LOOP + "_diffusion_sample_canvas", sample_canvas, _try_sample),
    Hook(_LOOP + "_diffusion_token_probability", token_probability, _try_probability),
    Hook(_LOOP + "_diffusion_token_entropy", token_entropy, _try_entropy),
    Hook(
        _LOOP + "_diffusion_confidence_transfer_mask",
        confidence_transfer_mask,
        _try_confidence_mask,
    ),
    Hook(_LOOP + "_diffusion_entropy_transfer_mask", entropy_transfer_mask, _try_entropy_mask),
)
