"""The steps of mlx-lm's `GenerationBatch`. Between them, its state is what the host would leave."""

import copy
import math
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx

from mlx_commit.integrations.patching import samplers, swaps
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.lm import toy
from mlx_commit.integrations.patching.lm.rows import Row, seed_for
from mlx_commit.integrations.patching.lm.sampling import MAKE_SAMPLER
from mlx_commit.integrations.patching.lm.steps import Stepper, Turn, cached_length, feed, plain_pass

_STEP = "mlx_lm.generate:GenerationBatch._step"
_NEXT = "mlx_lm.generate:GenerationBatch.next"
_FIELDS = {
    *("model", "uids", "prompt_cache", "tokens", "samplers", "fallback_sampler", "max_tokens"),
    *("logits_processors", "stop_sequences", "_token_context", "_num_tokens", "_matchers"),
    *("_current_tokens", "_current_logprobs", "_next_tokens", "_next_logprobs"),
}

# By the row's stop matcher, which the host moves from batch to batch and drops with the row.
_rows: WeakKeyDictionary[Any, Row] = WeakKeyDictionary()
_steppers: WeakKeyDictionary[Any, Stepper] = WeakKeyDictionary()
_seeds: WeakKeyDictionary[Any, mx.array | None] = WeakKeyDictionary()  # by stop sequences


def admit(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Requests leave the queue in order, but drafts decide in which order their prompts end."""
    batch = original(*args, **kwargs)
    batch.stop_sequences = list(map(copy.copy, batch.stop_sequences))  # Requests may share one.
    _seeds.update(zip(batch.stop_sequences, map(seed_for, _samplers(batch)), strict=True))
    return batch


def step(self: Any) -> Any:
    """One draw for all the rows. With drafts, this is only a request's first pass."""
    if _NEXT not in swaps.installed():
        each = _samplers(self)
        if all(x is each[0] for x in each):
            return NotImplemented
        requests = [samplers.settings_of(x) for x in each]
        if not any(x and x.temperature for x in requests):
            if None in requests:
                swaps.count(_STEP, samplers.UNKNOWN_SAMPLER)
            return NotImplemented
    rows, inputs, logprobs = _rows_of(self), self._next_tokens, self._next_logprobs
    feed(rows, inputs)
    upcoming = plain_pass(_STEP, self.model, self.prompt_cache, rows, inputs)
    self._next_tokens, self._next_logprobs = upcoming
    mx.async_eval(upcoming)
    token_ids = inputs.tolist()
    for text, token in zip(self.tokens, token_ids, strict=True):
        text.append(token)
    return token_ids, logprobs


def next_responses(self: Any) -> Any:
    """A request may get several responses, in order."""
    if not self.uids:
        return []
    if (stepper := _steppers.get(self)) is None:
        stepper = _steppers[self] = Stepper(_NEXT, self.model, self.prompt_cache)
    rows = _rows_of(self)
    turns = [
        Turn(
            row, self.tokens[i], self.max_tokens[i] - self._num_tokens[i], self._matchers[i].advance
        )
        for i, row in enumerate(rows)
    ]
    # A caller may have given a cache without its tokens.
    length = max(cached_length(self.prompt_cache), *map(len, self.tokens))
    outputs, self._next_tokens, keep = stepper.step(
        self.prompt_cache, turns, self._next_tokens, length, math.inf
    )
    if keep:
        keep([len(output.token_ids) for output in outputs])

    responses, staying = [], []
    for i, (token_ids, logprobs, has_stopped) in enumerate(outputs):
        if not self._num_tokens[i]:  # The prompt's last token had a pass too.
            rows[i].count(_NEXT, passes=1)
            weakref.finalize(self._matchers[i], rows[i].log).atexit = False
        rows[i].count(_NEXT, tokens=len(token_ids))
        self.tokens[i] += token_ids
        self._num_tokens[i] += len(token_ids)
        *shown, self._next_logprobs[i] = self._next_logprobs[i], *logprobs
        responses += [
            self.Response(self.uids[i], token, own, None, None, None)
            for token, own in zip(token_ids, shown, strict=True)
        ]
        if has_stopped or self._num_tokens[i] >= self.max_tokens[i]:
            last = responses[-1]
            last.finish_reason = "stop" if has_stopped else "length"
            last.prompt_cache, last.all_tokens = self.extract_cache(i), self.tokens[i]
        else:
            staying.append(i)
    if len(staying) < len(rows):
        self.filter(staying)
    return responses


def _samplers(batch: Any) -> list[Function]:
    own = batch.samplers or [None] * len(batch.uids)
    return [batch.fallback_sampler if x is None else x for x in own]


def _rows_of(batch: Any) -> list[Row]:
    rows = []
    for i, (matcher, sampler) in enumerate(zip(batch._matchers, _samplers(batch), strict=True)):
        processors = (batch.logits_processors and batch.logits_processors[i]) or ()
        row = _rows.get(matcher)
        if row is None or row.sampler is not sampler or row.processors is not processors:
            seed = _seeds.pop(batch.stop_sequences[i], None)
            row = _rows[matcher] = Row(sampler, processors, batch._token_context[i], seed)
        rows.append(row)
    return rows


def _try(_: Function) -> Iterator[Any]:
    from mlx_lm.generate import StopSequences
    from mlx_lm.sample_utils import make_logits_processors, make_sampler

    each = [make_sampler(2.0, top_k=1), partial(mx.argmin, axis=-1), None]
    penalties: list[list[Function]] = [make_logits_processors(repetition_penalty=3.0), [], []]
    stops = [StopSequences(), StopSequences(), StopSequences([(3, 4)])]
    yield toy.run_batch([7, 3, 9], samplers=each, logits_processors=penalties, stop_sequences=stops)


def _check_fields() -> str | None:
    """A field that we do not know would fall out of step with the others."""
    from mlx_lm.generate import GenerationBatch

    unknown = vars(GenerationBatch.empty(None, None)).keys() - _FIELDS
    return f"has fields that we do not know ({', '.join(sorted(unknown))})" if unknown else None


STEP = Hook(
    _STEP,
    step,
    _try,
    check=_check_fields,
    needs=MAKE_SAMPLER,
    optional=True,
    gain="one draw for a batch of different requests",
    counted=False,
    needs_kernels=False,
)
NEXT = Hook(
    _NEXT,
    next_responses,
    _try,
    needs=STEP,
    optional=True,
    gain="drafts for batches, and so for most of a server's requests",
    counted=False,
    needs_kernels=False,
)
ADMIT = Hook(
    "mlx_lm.generate:BatchGenerator._make_batch",
    admit,
    _try,
    needs=NEXT,
    wraps=True,
    optional=True,
    gain="a seed that repeats a batch with drafts",
    counted=False,
    needs_kernels=False,
)
