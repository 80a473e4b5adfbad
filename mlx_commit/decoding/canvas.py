"""The rolling canvas: propose, commit, shift each row by its own length, refill the tail."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_commit import CommitPolicy, TokenStats
from mlx_commit.decoding.deciders import Evidence, PolicyDecider, RuleDecider
from mlx_commit.decoding.protocols import CanvasModel, CanvasRow
from mlx_commit.decoding.results import Decoding, Reason, Step
from mlx_commit.decoding.rows import Guess, Row, check_logits
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping
from mlx_commit.ops.acceptance import RuleFunction, as_rule

Commit = CommitPolicy | RuleFunction


@dataclass(frozen=True)
class Canvas:
    """The canvas that a model expects. Give either `vocab_size` or `mask_id`.

    With `vocab_size`, open positions hold the last proposal and the tail is refilled with random
    ids. With `mask_id`, every open position holds the mask. `causal` says that a position sees
    only those before it, so it is a candidate only if the proposal left all of them as they were.
    """

    width: int
    vocab_size: int | None = None
    mask_id: int | None = None
    causal: bool = False

    def __post_init__(self) -> None:
        if self.width < 1:
            raise ValueError(f"the canvas width must be at least 1, not {self.width}")
        if (self.vocab_size is None) == (self.mask_id is None):
            raise ValueError("a canvas needs exactly one of vocab_size and mask_id")
        if self.vocab_size is not None and self.vocab_size < 1:
            raise ValueError(f"vocab_size must be at least 1, not {self.vocab_size}")

    @property
    def waiting_helps(self) -> bool:
        """Whether a step that commits nothing changes what the first position sees."""
        return self.mask_id is None and not self.causal


def decode_canvas(
    model: CanvasModel,
    prompts: Sequence[Sequence[int]],
    canvas: Canvas,
    stopping: Stopping,
    *,
    commit: Commit | None = None,
    sampling: Sampling = GREEDY,
    seeds: Sequence[int] | None = None,
) -> Decoding:
    """Continue each prompt under a budget policy (by default `CommitPolicy()`) or a rule.

    Where waiting cannot help, a policy jumps at once. A position that a rule accepts keeps its
    token, which the model sees, and is committed once all before it are accepted too.

    A row's randomness comes from its prompt and its seed, never from the rest of the batch.
    `seeds` gives each row its own in place of `sampling.seed`, to sample one prompt many times.
    """
    if seeds is None:
        seeds = [sampling.pick_seed()] * len(prompts)
    if len(seeds) != len(prompts):
        raise ValueError(f"got {len(seeds)} seeds for {len(prompts)} prompts")
    decider: PolicyDecider | RuleDecider
    if callable(commit):
        decider = RuleDecider(as_rule(commit))
    else:
        policy = commit or CommitPolicy()
        stop_ids = tuple(dict.fromkeys((*stopping.stop_token_ids, *policy.stop_token_ids)))
        stopping = dataclasses.replace(stopping, stop_token_ids=stop_ids)
        policy = dataclasses.replace(policy, stop_token_ids=stop_ids)
        decider = PolicyDecider(policy, len(prompts), canvas.width, may_wait=canvas.waiting_helps)
    rows = [
        _RollingRow(index, prompt, stopping, canvas, seed)
        for index, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True))
    ]
    return Decoding(_steps(model, rows, canvas, decider, sampling), len(rows))


class _RollingRow(Row):
    def __init__(
        self, index: int, prompt: Sequence[int], stopping: Stopping, canvas: Canvas, seed: int
    ) -> None:
        super().__init__(index, prompt, stopping)
        self.canvas = canvas
        self.generator = random.Random(f"{seed} {self.prompt}")
        self.token_ids = self._refill(canvas.width)
        self.fixed: dict[int, Guess] = {}  # by offset: accepted, but not yet reached by the prefix
        self.idle_steps = 0

    def view(self) -> CanvasRow:
        return CanvasRow(self.index, self.context, tuple(self.token_ids), self.remaining)

    def candidates(self) -> list[bool]:
        return [i < self.remaining and i not in self.fixed for i in range(self.canvas.width)]

    def advance(self, guesses: list[Guess], decider: PolicyDecider | RuleDecider) -> Step:
        self.check_usable(guesses)
        accepted = {offset: guess for offset, guess in enumerate(guesses) if guess.accepted}
        self.idle_steps = 0 if accepted else self.idle_steps + 1
        if self.idle_steps >= decider.patience:
            raise self.error(f"the row cannot advance; {decider.advice}")

        reason: Reason = "rule"
        if isinstance(decider, PolicyDecider):
            reason = "jump" if guesses[0].jumped else "budget" if accepted else "wait"
        guesses = [self.fixed.get(offset, guess) for offset, guess in enumerate(guesses)]
        self.fixed |= {i: guess._replace(accepted=False) for i, guess in accepted.items()}
        length = next(offset for offset in itertools.count() if offset not in self.fixed)
        step = self.commit(guesses[: self.remaining], length, reason)
        self._roll(guesses, length)
        return step

    def _roll(self, guesses: list[Guess], length: int) -> None:
        mask_id = self.canvas.mask_id
        token_ids = [
            guess.token if mask_id is None or offset in self.fixed else mask_id
            for offset, guess in enumerate(guesses)
        ]
        self.token_ids = token_ids[length:] + self._refill(length)
        self.fixed = {i - length: guess for i, guess in self.fixed.items() if i >= length}

    def _refill(self, count: int) -> list[int]:
        if self.canvas.mask_id is not None:
            return [self.canvas.mask_id] * count
        return self.generator.choices(range(self.canvas.vocab_size or 0), k=count)


def _steps(
    model: CanvasModel,
    rows: list[_RollingRow],
    canvas: Canvas,
    decider: PolicyDecider | RuleDecider,
    sampling: Sampling,
) -> Iterator[Step]:
    state = None
    while rows:
        views = tuple(row.view() for row in rows)
        logits, state = _checked(model(views, state), len(rows), canvas.width)

        contexts = [view.context for view in views]
        stats = sampling.stats(logits, contexts, [row.generator for row in rows])
        token_ids = mx.array([row.token_ids for row in rows])
        candidates = mx.array([row.candidates() for row in rows])
        if canvas.causal:
            candidates &= _follows_unchanged(stats, token_ids)
        remaining = mx.array([min(row.remaining, canvas.width) for row in rows])
        margin = functools.partial(sampling.margin, logits, contexts)
        guesses = decider(Evidence(stats, token_ids, candidates, remaining, margin))

        lengths = []
        for row, row_guesses in zip(rows, guesses, strict=True):
            step = row.advance(row_guesses, decider)
            lengths.append(step.length)
            yield step

        if state is not None:
            state = _shift_left(state, mx.array(lengths))
        unfinished = [place for place, row in enumerate(rows) if not row.stop_reason]
        if unfinished and len(unfinished) < len(rows):
            decider.keep_rows(mx.array(unfinished))
            state = None if state is None else state[mx.array(unfinished)]
        rows = [rows[place] for place in unfinished]


def _checked(
    output: tuple[mx.array, mx.array | None], batch: int, width: int
) -> tuple[mx.array, mx.array | None]:
    if isinstance(output, mx.array):
        raise ValueError("a canvas model must return its logits and a state, which may be None")
    logits, state = output
    check_logits(logits, batch, width)
    if state is not None and state.shape[:2] != (batch, width):
        raise ValueError(
            f"the model returned a state of shape {list(state.shape)}, not [{batch}, {width}, ...]"
        )
    return logits, state


def _follows_unchanged(stats: TokenStats, token_ids: mx.array) -> mx.array:
    """The positions before which the canvas already held what a commit or a jump would write."""
    changed = (stats.sampled_ids != token_ids) | (stats.greedy_ids != token_ids)
    return mx.array(mx.cumsum(changed, axis=-1, inclusive=False) == 0)


def _shift_left(state: mx.array, lengths: mx.array) -> mx.array:
    """Shift `[batch, width, ...]` along the canvas by each row's length, with zeros behind."""
    batch, width = state.shape[:2]
    padded = mx.concatenate([state, mx.zeros_like(state[:, :1])], axis=1)
    sources = mx.minimum(mx.arange(width) + lengths[:, None], width)
    return padded[mx.arange(batch)[:, None], sources]
