"""mlx-lm's loop for one request, `generate_step`, with drafts from the request's own text."""

import inspect
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx

from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.lm import toy
from mlx_commit.integrations.patching.lm.rows import Row
from mlx_commit.integrations.patching.lm.sampling import MAKE_SAMPLER
from mlx_commit.integrations.patching.lm.serving import Served, serving
from mlx_commit.integrations.patching.lm.steps import Stepper, Turn, cached_length, plain_pass

_LOOP = "mlx_lm.generate:generate_step"
_SHARED_ARGUMENTS = {
    *("prompt", "model", "stream", "max_tokens", "sampler", "logits_processors", "prompt_cache"),
    *("prefill_step_size", "kv_bits", "kv_group_size", "quantized_kv_start"),
}
_OWN_ARGUMENTS = {"max_kv_size", "prompt_progress_callback", "input_embeddings"}
_CLEARING_INTERVAL = 256  # in passes. MLX would keep the buffers of every length of cache.

_loops: WeakValueDictionary[int, Generator[Any, None, None]] = WeakValueDictionary()  # by cache


class Call(SimpleNamespace):
    """The arguments of one of the host's loops, and what both loops do with them."""

    @classmethod
    def of(cls, loop: Function, own: set[str], args: Any, kwargs: Any) -> "Call | None":
        """None unless the loop has just the arguments that we know."""
        bound = inspect.signature(loop).bind(*args, **kwargs)
        bound.apply_defaults()
        return cls(**bound.arguments) if bound.arguments.keys() == _SHARED_ARGUMENTS | own else None

    @property
    def is_empty(self) -> bool:
        return not (len(self.prompt) and self.max_tokens)

    def alone(self, loop: Generator[Any, None, None]) -> Generator[Any, None, None]:
        """A loop that was left open on the same cache must give its draft back first."""
        if self.prompt_cache is not None:
            if earlier := _loops.get(id(self.prompt_cache)):
                earlier.close()
            _loops[id(self.prompt_cache)] = loop
        yield from loop

    def row(self, context: mx.array) -> Row:
        from mlx_lm import sample_utils
        from mlx_lm.models.cache import TokenBuffer

        row = Row(
            self.sampler or sample_utils.greedy_sampler, self.logits_processors, TokenBuffer()
        )
        row.feed(context)
        return row

    def prefill(
        self, model: Any, cache: list[Any], token_ids: mx.array, report: Function = lambda _: None
    ) -> None:
        for start in range(0, len(token_ids), self.prefill_step_size):
            chunk = token_ids[start : start + self.prefill_step_size]
            model(chunk[None], cache=cache)
            self.quantize(cache)
            mx.eval([layer.state for layer in cache])
            report(start + len(chunk))
            mx.clear_cache()

    def quantize(self, cache: list[Any]) -> None:
        from mlx_lm.generate import maybe_quantize_kv_cache

        maybe_quantize_kv_cache(cache, self.quantized_kv_start, self.kv_group_size, self.kv_bits)

    def widest(self, length: int) -> float:
        """The tokens after the cache is quantised must see it so, and need a pass of their own."""
        is_ahead = self.kv_bits is not None and length < self.quantized_kv_start
        return self.quantized_kv_start - length if is_ahead else math.inf

    def left(self, given_out: int) -> Any:
        return math.inf if self.max_tokens < 0 else self.max_tokens - given_out


def generate_step(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    call = Call.of(original, _OWN_ARGUMENTS, args, kwargs)
    if call is None or call.input_embeddings is not None or call.is_empty:
        return NotImplemented
    return call.alone(_tokens(call, serving.get()))


def _tokens(call: Call, served: Served) -> Generator[tuple[int, mx.array], None, None]:
    from mlx_lm.models.cache import make_prompt_cache

    prompt, cache = call.prompt, call.prompt_cache
    report = call.prompt_progress_callback or (lambda *_: None)
    if cache is None:
        cache = make_prompt_cache(call.model, max_kv_size=call.max_kv_size)
    with mx.stream(call.stream):
        report(0, len(prompt))
        call.prefill(call.model, cache, prompt[:-1], lambda done: report(done, len(prompt)))
        row = call.row(prompt)
        next_ids, (upcoming,) = plain_pass(_LOOP, call.model, cache, [row], prompt[-1:])
        call.quantize(cache)
        mx.async_eval(next_ids, upcoming)
        text = [*(served.prompt or prompt.tolist())]
    row.count(_LOOP, passes=1)
    stepper = Stepper(_LOOP, call.model, cache, served.is_seeded)
    start, cached, keep, shown = len(text), cached_length(cache), None, 0
    try:
        while (left := call.left(given_out := len(text) - start)) > 0:
            turn, length = Turn(row, text, left, served.end_ids.__contains__), cached + given_out
            with mx.stream(call.stream):
                ((token_ids, logprobs, _),), next_ids, keep = stepper.step(
                    cache, [turn], next_ids, length, call.widest(length)
                )
            if not given_out:
                report(len(prompt), len(prompt))
            text += token_ids
            *logprobs, upcoming = upcoming, *logprobs
            for shown, pair in enumerate(zip(token_ids, logprobs, strict=True), 1):
                if shown == len(token_ids):  # A caller that stops here finds the cache right.
                    keep, settle = None, keep
                    _settle(call, cache, settle, shown)
                row.count(_LOOP, tokens=1)
                yield pair
            if row.tally["passes"] % _CLEARING_INTERVAL == 2:
                mx.clear_cache()
    finally:
        if keep:
            _settle(call, cache, keep, shown)
        row.log()


def _settle(call: Call, cache: list[Any], keep: Function | None, count: int) -> None:
    with mx.stream(call.stream):
        if keep:
            keep([count])
        call.quantize(cache)


def stream_generate(
    original: Function, /, model: Any, tokenizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Tells the loop that it starts where a text ends, so that no draft goes past that."""
    from mlx_lm.tokenizer_utils import TokenizerWrapper

    if not isinstance(tokenizer, TokenizerWrapper):
        tokenizer = TokenizerWrapper(tokenizer)
    with closing(original(model, tokenizer, *args, **kwargs)) as responses:
        known = serving.set(serving.get()._replace(end_ids=frozenset(tokenizer.eos_token_ids)))
        try:
            first = next(responses)
        finally:
            serving.reset(known)
        yield first
        yield from responses


def _try(loop: Function) -> Iterator[Any]:
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.sample_utils import make_logits_processors

    for count, processors in (5, None), (9, make_logits_processors({2: 0.5}, 1.5)):
        cache = make_prompt_cache(model := toy.ToyModel())
        options = {"max_tokens": 9, "prompt_cache": cache, "logits_processors": processors}
        with closing(loop(mx.array(toy.PROMPTS[0]), model, **options)) as pairs:
            yield [next(pairs) for _ in range(count)]
        yield cache[0].offset


LOOP = Hook(
    _LOOP,
    generate_step,
    _try,
    needs=MAKE_SAMPLER,
    wraps=True,
    optional=True,
    gain="drafts for chat, generate and a server's seeded requests",
    counted=False,
    needs_kernels=False,
)
ENDS = Hook(
    "mlx_lm.generate:stream_generate",
    stream_generate,
    wraps=True,
    optional=True,
    gain="drafts that stop at the end of the text",
    counted=False,
    needs_kernels=False,
)
