"""mlx-lm's loop with a draft model. Its drafts are verified by blocks, and taken back exactly."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import mlx.core as mx

from mlx_commit.integrations.patching import payoff, swaps
from mlx_commit.integrations.patching.hook import Function, Hook
from mlx_commit.integrations.patching.lm import toy
from mlx_commit.integrations.patching.lm.rows import normalized
from mlx_commit.integrations.patching.lm.sampling import MAKE_SAMPLER
from mlx_commit.integrations.patching.lm.serving import serving
from mlx_commit.integrations.patching.lm.single import Call
from mlx_commit.integrations.patching.lm.steps import cached_length, kept_until_stop, tentatively
from mlx_commit.integrations.patching.verifier import Verifier
from mlx_commit.ops.drawing import next_key

_LOOP = "mlx_lm.generate:speculative_generate_step"
_Token = tuple[int, mx.array, bool]  # with its log-probabilities, and whether it was a draft


class _Rounds:
    """In each round the target reads its last token and a draft, and the drafter lags behind."""

    def __init__(self, call: Call) -> None:
        from mlx_lm.models.cache import make_prompt_cache

        self._call, models = call, (call.model, call.draft_model)
        self._cache, self._small_cache = scratch = [make_prompt_cache(x) for x in models]
        if call.prompt_cache is not None:
            count = len(self._cache)
            self._cache, self._small_cache = call.prompt_cache[:count], call.prompt_cache[count:]
        else:
            scratch = [make_prompt_cache(x) for x in models]
        # Only the shapes are wanted, so these passes never run.
        shown = [x(mx.array([[0]]), cache=y) for x, y in zip(models, scratch, strict=True)]
        self._vocab, self._small_vocab = (logits.shape[-1] for logits in shown)

        self.row = call.row(call.prompt[:0])
        settings, self._verifier = self.row.settings, None
        if settings and settings.temperature and settings.top_k < self._vocab:
            self._verifier = (
                Verifier(settings, next_key()[0]) if payoff.can_read(shown[0]) else None
            )
        call.prefill(call.draft_model, self._small_cache, self._readable(call.prompt[:-1]))
        call.prefill(call.model, self._cache, call.prompt[:-1])
        self._length = max(cached_length(self._cache), cached_length(self._small_cache))
        self._guessed: list[int] = []
        self._owed: list[int] = []  # what the target's cache holds, and the drafter's does not

    def run(self, token: int, room: float, end_ids: frozenset[int]) -> list[_Token]:
        """The drafts that hold, up to an end token, and one token more."""
        call = self._call
        self.row.feed(mx.array([token]))
        if count := self._count(room):
            with (
                tentatively(call.model, self._cache) as self._target,
                tentatively(call.draft_model, self._small_cache) as self._drafter,
            ):
                return self._verified(self._target, token, self._drafts(token, count), end_ids)
        target = partial(call.model, cache=self._cache)
        return self._verified(target, token, mx.array([], mx.uint32), end_ids)

    def keep(self, count: int) -> None:
        """Of the last round's drafts."""
        kept = self._guessed[:count]
        if self._guessed:
            read = min(count, len(self._guessed) - 1)  # The drafter never reads its last draft.
            self._target.keep([1 + count])
            self._drafter.keep([len(self._owed) + read])
            self._owed = kept[read:]
        self.row.feed(mx.array(kept, mx.int32))
        self._length += 1 + count
        self._quantize()

    def catch_up(self) -> None:
        """Make both caches hold the same tokens, for the caller who keeps them."""
        if self._call.prompt_cache is not None and self._owed:
            owed, self._owed = self._readable(mx.array(self._owed)), []
            self._call.prefill(self._call.draft_model, self._small_cache, owed)
            self._quantize()

    def _count(self, room: float) -> int:
        from mlx_commit.integrations.caches import draft_limit

        call = self._call
        if (count := min(call.num_draft_tokens, room, call.widest(self._length) - 1)) <= 0:
            return 0
        pairs = (call.model, self._cache), (call.draft_model, self._small_cache)
        limit = min(draft_limit(*pair) if pair[1] else math.inf for pair in pairs)
        return int(max(min(count, limit - self._length - 1), 0))

    def _drafts(self, token: int, count: int) -> mx.array:
        drafts, inputs = mx.array([], mx.uint32), mx.array([*self._owed, token], mx.uint32)
        draw = self._verifier.draft if self._verifier else self.row.sampler
        for _ in range(count):
            logits = self._drafter(self._readable(inputs)[None])[:, -1, : self._vocab]
            if (missing := self._vocab - self._small_vocab) > 0:
                logits = mx.pad(logits, [(0, 0), (0, missing)], constant_values=-math.inf)
            logits = self.row.processed(logits, drafts)
            inputs = draw(logits - mx.logsumexp(logits, axis=-1, keepdims=True)).astype(mx.uint32)
            drafts = mx.concatenate([drafts, inputs])
            mx.async_eval(drafts)
        return drafts

    def _verified(
        self, target: Function, token: int, drafts: mx.array, end_ids: frozenset[int]
    ) -> list[_Token]:
        row, count = self.row, len(drafts)
        logits = target(mx.concatenate([mx.array([token], mx.uint32), drafts])[None])
        logprobs = normalized([row], logits[:, -count - 1 :], [drafts])
        if self._verifier and count:
            swaps.count(_LOOP)
            chosen = self._verifier.verify(logprobs[None], drafts[None])[0]
        else:
            chosen = row.sampler(logprobs)
        mx.eval(chosen, drafts)
        lists: Any = drafts.tolist(), chosen.tolist()
        self._guessed, token_ids = lists
        kept, _ = kept_until_stop(self._guessed, token_ids, end_ids.__contains__)
        row.count(_LOOP, passes=1, guessed=count, kept=len(kept))
        found = [(token_ids[i], logprobs[i], i < len(kept)) for i in range(len(kept) + 1)]
        mx.eval([each[1] for each in found])
        self._owed.append(token)
        return found

    def _readable(self, token_ids: mx.array) -> mx.array:
        """Any token may stand in for one that the drafter lacks: its drafts are only worse."""
        if self._small_vocab >= self._vocab:
            return token_ids
        return mx.where(token_ids < self._small_vocab, token_ids, 0)

    def _quantize(self) -> None:
        for cache in self._cache, self._small_cache:
            self._call.quantize(cache)
        if self._call.prompt_cache is not None:  # Quantising replaces the layers.
            self._call.prompt_cache[:] = self._cache + self._small_cache


def generate(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    call = Call.of(original, {"draft_model", "num_draft_tokens"}, args, kwargs)
    if call is None or call.is_empty:
        return NotImplemented
    return call.alone(_tokens(call, serving.get().end_ids))


def _tokens(call: Call, end_ids: frozenset[int]) -> Generator[_Token, None, None]:
    """A drawn token is given out after the round that reads it, so that the caches hold it."""
    with mx.stream(call.stream):
        rounds, token = _Rounds(call), int(call.prompt[-1])
    row, waiting = rounds.row, list[_Token]()
    unsettled = None  # the drafts of this round that the caller has seen, until it has seen all

    def settle(kept: int | None, is_last: bool) -> None:
        with mx.stream(call.stream):
            if kept is not None:
                rounds.keep(kept)
            if is_last:
                rounds.catch_up()

    try:
        while (left := call.left(row.tally["tokens"])) > 0:
            with mx.stream(call.stream):
                room = 0 if waiting and token in end_ids else left - len(waiting)
                *kept, drawn = rounds.run(token, room, end_ids)
            ready, token, waiting = waiting + kept, drawn[0], [drawn]
            for each in ready[:-1]:
                unsettled = (unsettled or 0) + each[2]
                row.count(_LOOP, tokens=1)
                yield each
            # A caller that stops at the last token of a round finds the caches right.
            unsettled = None
            settle(len(kept), is_last=len(ready) == left or any(x[0] in end_ids for x in ready))
            row.count(_LOOP, tokens=len(ready[-1:]))
            yield from ready[-1:]
    finally:
        settle(unsettled, is_last=True)
        row.log()


def _try(loop: Function) -> Iterator[Any]:
    from mlx_lm.sample_utils import make_logits_processors

    models, prompt = (toy.ToyModel(), toy.ToyModel(period=7)), mx.array(toy.PROMPTS[0])
    for processors in None, make_logits_processors({2: 0.5}, 1.5):
        with closing(loop(prompt, *models, logits_processors=processors)) as tokens:
            yield list(islice(tokens, 7))


HOOKS = (
    Hook(
        _LOOP,
        generate,
        _try,
        needs=MAKE_SAMPLER,
        wraps=True,
        optional=True,
        gain="more tokens from a draft model's pass, and right text with a sliding window",
        counted=False,
        needs_kernels=False,
    ),
)
