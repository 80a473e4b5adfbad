"""The top log-probabilities of mlx-vlm's batches, without its sort of the vocabulary.

The sort is written inline. So the host runs its step as if none were asked for, and they are
filled in afterwards, from the log-probabilities that it sampled from.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_commit import top_tokens
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.host_draw import MOST_TOP_TOKENS
from mlx_commit.integrations.patching.vlm import toy

_recorded: ContextVar[list[mx.array] | None] = ContextVar("recorded_logprobs", default=None)


def record_logprobs(
    sampler: Function,
    logprobs: mx.array,
    *,
    row_ids: list[int] | None = None,
    positions: list[int] | None = None,
) -> Any:
    if (recorded := _recorded.get()) is not None:
        recorded.append(logprobs)
    return NotImplemented


def step(original: Function, /, self: Any) -> Any:
    count = self.top_logprobs_k
    if not (self.compute_logprobs and 0 < count <= MOST_TOP_TOKENS):
        return NotImplemented
    self.top_logprobs_k = 0
    try:
        with _recording() as recorded:
            result = original(self)
    finally:
        self.top_logprobs_k = count
    _fill_in(self, recorded, count)
    return result


def first_step(
    original: Function,
    /,
    self: Any,
    sampler: Function,
    stop_criteria: Any,
    compute_logprobs: bool = True,
    top_logprobs_k: int = 0,
) -> Any:
    from mlx_vlm.generate.ar import GenerationBatch

    if not (compute_logprobs and 0 < top_logprobs_k <= MOST_TOP_TOKENS):
        return NotImplemented
    with _recording() as recorded:
        batch = original(self, sampler, stop_criteria, compute_logprobs, 0)
    if isinstance(batch, GenerationBatch):  # A speculative batch reports none.
        batch.top_logprobs_k = top_logprobs_k
        _fill_in(batch, recorded, top_logprobs_k)
    return batch


@contextmanager
def _recording() -> Iterator[list[mx.array]]:
    recorded: list[mx.array] = []
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)


def _fill_in(batch: Any, recorded: list[mx.array], count: int) -> None:
    if not recorded:  # Another thread has undone the patch during the step.
        return
    logprobs = recorded[-1]
    vocab = logprobs.shape[-1]
    # The host's order: NaN comes first, the highest id wins a tie, and impossible tokens fill up
    # the list. A quarter of any finite value lies above the number that stands for those.
    ranked = mx.maximum(logprobs[..., ::-1] * mx.array(0.25), mx.finfo(mx.float32).min / 2)
    ranked = mx.where(ranked <= 0, ranked, 1)
    ids = vocab - 1 - mx.maximum(top_tokens(ranked, min(count, vocab)).ids, 0)
    batch._next_top_idx, batch._next_top_lp = ids, mx.take_along_axis(logprobs, ids, axis=-1)
    mx.async_eval(batch._next_top_idx, batch._next_top_lp)


def _try(_: Function) -> Iterator[Any]:
    for greedy in (False, True):  # A shortcut for greedy requests would pass by our recording.
        yield from toy.run_batch(greedy, top_logprobs_k=3)


_MODULE = "mlx_vlm.generate.ar:"
_hook = partial(Hook, optional=True, gain="top logprobs without a sort")
# It changes nothing, and the others' trials show whether it records the right array.
_RECORD = _hook(_MODULE + "_sample_with_positions", record_logprobs, counted=False)
HOOKS = (
    _RECORD,
    _hook(_MODULE + "GenerationBatch._step", step, _try, needs=_RECORD, wraps=True),
    _hook(_MODULE + "PromptProcessingBatch.generate", first_step, _try, needs=_RECORD, wraps=True),
)
