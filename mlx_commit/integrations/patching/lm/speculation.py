"""mlx-lm's speculative loop, given a sampler whose answers for the target are verified drafts."""

import inspect
from collections.abc import Generator
from contextlib import closing
from typing import Any

import mlx.core as mx

from mlx_commit.integrations.patching import payoff, samplers, swaps
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.host_draw import HostSampling
from mlx_commit.integrations.patching.lm.sampling import MAKE_SAMPLER
from mlx_commit.integrations.patching.verifier import Verifier
from mlx_commit.ops.drawing import next_key

_LOOP = "mlx_lm.generate:speculative_generate_step"


class _RoundSampler:
    """The host calls it for each draft, and then for the target's positions.

    With logits processors those come one at a time, and each answer is the next one's context.
    So the drafts stand in until the last position is known, and are then overwritten in place.
    """

    def __init__(self, theirs: Function, request: HostSampling, drafts: int, tokens: int) -> None:
        self._theirs, self._request, self._most_drafts = theirs, request, drafts
        self.tokens_left = tokens
        self._verifier: Verifier | None = None
        self._logprobs: list[mx.array] = []
        self._stand_ins: list[mx.array] = []

    def __call__(self, logprobs: mx.array) -> Any:
        if not (payoff.can_read(logprobs) and self._request.top_k < logprobs.shape[-1]):
            self._most_drafts = 0
        count = min(self._most_drafts, self.tokens_left)
        if count <= 0:
            return self._theirs(logprobs)
        self._verifier = verifier = self._verifier or Verifier(self._request, next_key()[0])
        if len(verifier.drafts) < count:
            swaps.count(_LOOP)
            return verifier.draft(logprobs)

        self._logprobs.append(logprobs)
        if len(logprobs) == 1 and len(self._logprobs) <= count:
            self._stand_ins.append(verifier.drafts[len(self._stand_ins)][0])
            return self._stand_ins[-1]
        swaps.count(_LOOP)
        drafts = mx.concatenate(verifier.drafts, axis=1)
        tokens = verifier.verify(mx.concatenate(self._logprobs)[None], drafts)[0]
        for position, stand_in in enumerate(self._stand_ins):
            stand_in[:] = tokens[position : position + 1]
        self._logprobs, self._stand_ins = [], []
        return tokens[-len(logprobs) :]


def generate(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    request = samplers.settings_of(kwargs.get("sampler"))
    if not (request and request.temperature):  # Greedy drafts are kept exactly if they match.
        return NotImplemented
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    counts = call.arguments["num_draft_tokens"], call.arguments["max_tokens"]
    sampler = _RoundSampler(kwargs["sampler"], request, *counts)
    return _counting_down(original(*args, **kwargs | {"sampler": sampler}), sampler)


def _counting_down(
    tokens: Generator[Any, None, None], sampler: _RoundSampler
) -> Generator[Any, None, None]:
    with closing(tokens):  # The host rewinds its caches when it is closed.
        for token in tokens:
            sampler.tokens_left -= 1
            yield token


HOOKS = (
    Hook(
        _LOOP,
        generate,
        fingerprints={_LOOP: "7ce5cc5ca6f5876e"},
        needs=MAKE_SAMPLER,
        wraps=True,
        optional=True,
        counted=False,
    ),
)
