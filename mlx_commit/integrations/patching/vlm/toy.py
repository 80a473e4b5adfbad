"""A toy model and DFlash drafter, for the trials that run mlx-vlm's loops."""

from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from mlx_commit.integrations.patching import trials
from mlx_commit.integrations.patching.hook import Function

_TOKENS, _BLOCK = 5, 3


class _Target:
    """Counts upwards."""

    layers = ()

    def __call__(self, inputs: mx.array, **_: Any) -> SimpleNamespace:
        logits = trials.logits_favouring(inputs + 1)
        return SimpleNamespace(logits=logits, hidden_states=[logits], gdn_states=None)

    def rollback_speculative_cache(self, *_: Any) -> None:
        """It has no cache."""


class _Drafter:
    """Counts upwards too, but gets 3 wrong."""

    config = SimpleNamespace(target_layer_ids=[0], block_size=_BLOCK)

    def __init__(self) -> None:
        self.accept_lens: list[int] = []

    def make_cache(self, *_: Any) -> list[Any]:
        return []

    reset = make_cache

    def draft_block(
        self, last: int, hidden: Any, cache: Any, size: int, sampler: Function, dtype: mx.Dtype
    ) -> Any:
        ids = last + mx.arange(1, size)[None]
        return sampler(trials.logits_favouring(ids + (ids == 3))).astype(dtype)


def run_batch(greedy: bool, **options: Any) -> list[Any]:
    """The responses to two prompts. The options are for ``PromptProcessingBatch.generate``."""
    from mlx_vlm.generate.ar import PromptProcessingBatch

    prompts = PromptProcessingBatch(
        model=_Target(),
        uids=[0, 1],
        input_ids=[[7], [2]],
        max_tokens=[2, 3],
        inputs_embeds=mx.zeros((2, 1, 1)),
        prompt_kwargs={},
        greedy_sampling=greedy,
    )
    batch = prompts.generate(lambda x: mx.argmax(x, axis=-1), lambda _: False, **options)
    return [response for _ in range(3) for response in batch.next()]


def alone(start: Function, sampler: Function) -> list[Any]:
    """Through ``run_speculative_rounds``."""
    prompt = mx.array([[7]])
    output = _Target()(prompt)
    first = mx.array([0]), output.logits[0], output
    options = {"draft_kind": "dflash", "max_tokens": _TOKENS, "sampler": sampler}
    return [x for x, _ in start(_Target(), _Drafter(), [], prompt, *first, **options)]


def in_rounds(start: Function, sampler: Function) -> list[Any]:
    """Through ``run_speculative_server_rounds``."""
    steps = [tokens for tokens, _ in _start_two(start, sampler=sampler, max_tokens=_TOKENS)]
    return [[x for x in row if x is not None] for row in zip(*steps, strict=True)]


def in_steps(start: Function, sampler: Function) -> list[Any]:
    """Through ``make_speculative_batch``."""
    batch = _start_two(start, sampler=sampler)
    rows: list[list[int]] = [[], []]
    for _ in range(_BLOCK):  # Each gives a row at least one token.
        for row, tokens in zip(rows, batch.step([_TOKENS] * 2, [*map(len, rows)]), strict=True):
            row += tokens
    return [row[:_BLOCK] for row in rows]


def _start_two(start: Function, **options: Any) -> Any:
    hidden = _Target()(mx.array([[7], [0]])).logits
    first = mx.array([0, 1])
    return start(
        _Target(), _Drafter(), [], hidden, draft_kind="dflash", first_bonus=first, **options
    )
