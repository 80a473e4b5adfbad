"""Block diffusion: refine a fixed block of positions until it is done, then start the next."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import mlx.core as mx

from mlx_commit import AcceptanceRule, CommitPolicy, Proposal, Threshold, TokenStats, TopK
from mlx_commit.decoding.checks import check_logits, checked_ids, require_function, require_type
from mlx_commit.decoding.deciders import Commit, WithinBudget, accept_by_row, proposal_for
from mlx_commit.decoding.device import Table, mask_of, padded_ids, read_back
from mlx_commit.decoding.protocols import BlockModel, BlockRow, TokenIds
from mlx_commit.decoding.results import Reason, Step
from mlx_commit.decoding.rows import Guesses
from mlx_commit.decoding.sampler import Sampler, by_row
from mlx_commit.decoding.schedules import EarlyStop, Progress
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping
from mlx_commit.decoding.stepping import BatchDecoding, BatchRow, Loop, RowSettings
from mlx_commit.ops.acceptance import RuleFunction, as_rule
from mlx_commit.ops.arguments import integer, number

Noise = Callable[[int, int], Sequence[int]]

_DEFAULT_RULE = Threshold()


@dataclass(frozen=True)
class Blocks:
    """How a model was trained to decode. Give either `vocab_size` or `mask_id`.

    Attributes:
        width: The positions in a block.
        vocab_size: Open positions hold random ids below this, drawn afresh in each step.
        mask_id: Open positions hold this mask, which is never proposed.
        steps: The most steps for a block. The last one takes whatever is still open. By default
            the block's width, or twice that with `edit`.
        temperature: The model's own temperature, or a schedule of it. It divides the logits, and
            the temperatures of `Sampling` then apply on top.
        softcap: The model's softcap, if its logits come without it.
        tokens: How many of the best open positions a step accepts whatever the rule says, or a
            schedule of that. `rank_by` says what is best, as in `TopK`.
        early_stop: Ends a block before its last step, taking whatever is still open.
        edit: A rule that may replace accepted tokens with new proposals. A block then ends only
            after a step that had nothing open and changed nothing.
        end_confidence: A factor on the confidence with which rules see a stop id. At 0, end
            tokens are accepted last.
        keep_accepted: If false, every position is open again in each step.
        ends_greedy: A block's tokens are the likeliest ones of its last step, at every position.
        min_width: Near the token limit a block shrinks, but not below this.
    """

    width: int
    vocab_size: int | None = None
    mask_id: int | None = None
    _: KW_ONLY
    steps: int | None = None
    temperature: float | Callable[[Progress], float] = 1.0
    softcap: float | None = None
    tokens: int | Callable[[Progress], int] | None = None
    rank_by: Literal["confidence", "margin", "entropy"] = "confidence"
    early_stop: EarlyStop | None = None
    edit: RuleFunction | None = None
    end_confidence: float = 1.0
    keep_accepted: bool = True
    ends_greedy: bool = False
    min_width: int = 1

    def __post_init__(self) -> None:
        if (self.vocab_size is None) == (self.mask_id is None):
            raise ValueError("blocks need exactly one of vocab_size and mask_id")
        integer("Blocks", "width", self.width, 1)
        integer("Blocks", "min_width", self.min_width, 1)
        for name, lowest in {"vocab_size": 1, "mask_id": 0, "steps": 1}.items():
            if getattr(self, name) is not None:
                integer("Blocks", name, getattr(self, name), lowest)
        if self.tokens is not None and not callable(self.tokens):
            integer("Blocks", "tokens", self.tokens, 0)
        if not callable(self.temperature):
            number("Blocks", "temperature", self.temperature, 0, above=True)
        if self.softcap is not None:
            number("Blocks", "softcap", self.softcap, 0, above=True)
        number("Blocks", "end_confidence", self.end_confidence, 0, 1)
        if self.rank_by not in ("confidence", "margin", "entropy"):
            raise ValueError(f"rank_by must be confidence, margin or entropy, not {self.rank_by!r}")
        if self.early_stop is not None:
            require_type("early_stop", self.early_stop, EarlyStop)
        if self.edit is not None:
            require_function("edit", self.edit)
            if not self.keep_accepted:
                raise ValueError("edit needs keep_accepted, or there is no token to edit")

    @property
    def may_revise(self) -> bool:
        """Whether an accepted token may still change before its block ends."""
        return self.edit is not None or self.ends_greedy or not self.keep_accepted


def decode_blocks(
    model: BlockModel,
    prompts: Sequence[Sequence[int]],
    blocks: Blocks,
    stopping: Stopping | Sequence[Stopping],
    *,
    commit: Commit | Sequence[Commit | None] | None = None,
    sampling: Sampling | Sequence[Sampling] = GREEDY,
    seeds: Sequence[int] | None = None,
    noise: Noise | None = None,
) -> BatchDecoding:
    """Continue each prompt block by block. Rows go through their blocks at their own pace.

    Each step accepts what the rule `commit` does, and the best `blocks.tokens`. With neither, the
    rule is `Threshold()`. A policy accepts the first open positions that fit its budget. Tokens
    are committed as soon as they and all before them can no longer change.

    `stopping`, `commit`, `sampling` and `seeds` are as in `decode_canvas`. `noise(row, count)`
    replaces the random ids. It is asked for a whole block, at its start and after each step but
    the last that `blocks.steps` allows.
    """
    loop = _BlockLoop(model, require_type("blocks", blocks, Blocks), noise)
    return BatchDecoding(loop, prompts, stopping, sampling, commit, seeds)


class _BlockRow(BatchRow):
    def __init__(
        self, index: int, prompt: Sequence[int], settings: RowSettings, loop: "_BlockLoop"
    ) -> None:
        super().__init__(index, prompt, settings)
        self.blocks = blocks = loop.blocks
        self._own_noise = loop.noise
        masks = () if blocks.mask_id is None else (blocks.mask_id,)
        self.sampling = dataclasses.replace(
            self.sampling,
            softcap=self.sampling.softcap or blocks.softcap,
            suppress_ids=(*masks, *self.sampling.suppress_ids),
        )
        commit = settings.commit
        self.rule: AcceptanceRule | None = None
        if isinstance(commit, CommitPolicy):
            self.rule = WithinBudget(commit)
            stop_ids = (*self.stopping.stop_token_ids, *commit.stop_token_ids)
            self.stopping = dataclasses.replace(self.stopping, stop_token_ids=stop_ids)
        elif commit is not None or blocks.tokens is None:
            self.rule = as_rule(_DEFAULT_RULE if commit is None else commit)
        self._start_block()

    def _start_block(self) -> None:
        blocks = self.blocks
        self.width = min(blocks.width, max(self.remaining, blocks.min_width))
        self.max_steps = blocks.steps or self.width * (1 if blocks.edit is None else 2)
        self.step = 0
        self.streamed = 0  # tokens of this block that are already committed
        self.is_open = bytearray([True]) * self.width
        self.block = self._filler()
        self._kept: Guesses | None = None
        self._likeliest: list[TokenIds] = []

    def progress(self) -> Progress:
        return Progress(self.step, self.max_steps, self.width, self.is_open.count(True))

    def view(self) -> BlockRow:
        blocks, positions = self.blocks, range(self.width)
        temperature = blocks.temperature
        if callable(temperature):
            temperature = temperature(self.progress())
            number("Blocks", "a scheduled temperature", temperature, 0, above=True)
        is_sparse = blocks.mask_id is not None and not blocks.may_revise and not blocks.early_stop
        wanted = tuple(itertools.compress(positions, self.is_open) if is_sparse else positions)
        remaining = self.remaining + self.streamed
        return BlockRow(
            self.index, self.context, self.block, wanted, remaining, self.step, temperature
        )

    def advance(self, drawn: Guesses, likeliest: Guesses, mask: list[bool]) -> Step:
        """Take one step, given its proposals and the positions that were accepted or edited."""
        blocks, positions = self.blocks, range(self.width)
        was_open = list(itertools.compress(positions, self.is_open))
        accepted = list(itertools.compress(positions, mask))
        judged = positions if blocks.may_revise else was_open
        if math.isnan(sum(drawn.confidence)):
            for offset in judged:
                self.check_usable(drawn.confidence[offset], offset - self.streamed)
        guesses = self._with_kept(drawn, mask)
        for offset in accepted:
            self.is_open[offset] = False
        self.step += 1
        is_last = self.step == self.max_steps
        filler = () if is_last else self._filler()

        reason: Reason = "rule" if accepted else "wait"
        is_full = blocks.keep_accepted and True not in self.is_open
        is_done = is_full and (blocks.edit is None or not (was_open or accepted))
        if not is_done and (is_last or self._stops_early(likeliest)):
            is_done, reason = True, "block"
            accepted = sorted({*accepted, *was_open})
        if is_done and blocks.ends_greedy:
            guesses = likeliest
        settled = self.width if is_done else 0 if blocks.may_revise else self.is_open.index(True)
        start = self.streamed
        offsets = [offset - start for offset in accepted]
        step = self.commit(guesses.between(start, self.width), offsets, settled - start, reason)

        if not is_done:
            self.streamed, self._kept = settled, guesses
            pairs = zip(self.is_open, filler, guesses.token_ids, strict=True)
            self.block = tuple([new if is_open else token for is_open, new, token in pairs])
            if not blocks.keep_accepted:
                self.is_open = bytearray([True]) * self.width
        elif not self.stop_reason:
            self.context += tuple(guesses.token_ids)
            self._start_block()
        return step

    def _filler(self) -> TokenIds:
        """What each position of the block holds if it is open."""
        if self.blocks.mask_id is not None:
            return (self.blocks.mask_id,) * self.width
        if self._own_noise is None:
            return tuple(self.noise(self.blocks.vocab_size or 0, self.width))
        token_ids = checked_ids("noise", self._own_noise(self.index, self.width))
        if len(token_ids) != self.width:
            raise ValueError(f"noise returned {len(token_ids)} ids, not {self.width}")
        return token_ids

    def _with_kept(self, drawn: Guesses, mask: list[bool]) -> Guesses:
        """`drawn`, except where an earlier step's token stands."""
        if self._kept is None or False not in self.is_open:
            return drawn
        ids, confidence, entropy = drawn.token_ids[:], drawn.confidence[:], drawn.entropy[:]
        kept_ids, kept_confidence, kept_entropy = self._kept
        for offset in range(self.width):
            if not (self.is_open[offset] or mask[offset]):
                ids[offset], confidence[offset] = kept_ids[offset], kept_confidence[offset]
                entropy[offset] = kept_entropy[offset]
        return Guesses(ids, confidence, entropy)

    def _stops_early(self, likeliest: Guesses) -> bool:
        if self.blocks.early_stop is None:
            return False
        self._likeliest.append(tuple(likeliest.token_ids))
        return self.blocks.early_stop.is_met(self._likeliest, likeliest.entropy)


class _BlockLoop(Loop[_BlockRow]):
    def __init__(self, model: BlockModel, blocks: Blocks, noise: Noise | None) -> None:
        super().__init__(model)
        if noise is not None:
            require_function("noise", noise)
        self.blocks, self.noise = blocks, noise
        self._edit = None if blocks.edit is None else as_rule(blocks.edit)

    def new_row(self, index: int, prompt: Sequence[int], settings: RowSettings) -> _BlockRow:
        return _BlockRow(index, prompt, settings, self)

    def run_pass(self, rows: list[_BlockRow]) -> Iterator[Step]:
        stats, accepted = self._propose(rows)
        with self.clock:
            masks = read_back(accepted, stats[:5])
        tables = [Table(array) for array in stats[:5]]
        for place, row in enumerate(rows):
            if not row.stop_reason:
                ids, confidence, best, best_confidence, entropy = (
                    table[place][: row.width] for table in tables
                )
                drawn = Guesses(ids, confidence, entropy)
                likeliest = Guesses(best, best_confidence, entropy)
                yield row.advance(drawn, likeliest, masks[place])

    def _propose(self, rows: list[_BlockRow]) -> tuple[TokenStats, mx.array]:
        """The statistics `[batch, width]`, and the positions that take their proposal."""
        views = tuple(row.view() for row in rows)
        with self.clock:
            logits = self.model(views)
        check_logits(logits, len(rows), max(len(view.positions) for view in views))
        width = max(row.width for row in rows)
        spread = _spreader(views, width)
        sampler = Sampler(
            [row.sampling for row in rows],
            (row.context for row in rows),
            [view.temperature for view in views],
        )
        stats = TokenStats(*map(spread, sampler.stats(logits, (row.generator for row in rows))))

        rules, quota = [row.rule for row in rows], self._quota(rows)
        canvases = [row.block for row in rows]
        proposal = proposal_for(
            [*rules, quota, self._edit], stats, lambda: spread(sampler.margin(logits)), canvases
        )
        if self.blocks.end_confidence < 1:
            stop_ids = padded_ids([row.stopping.stop_token_ids for row in rows])
            is_end = mx.equal(stats.sampled_ids[..., None], stop_ids[:, None]).any(axis=-1)
            proposal = _lowered(proposal, mx.where(is_end, self.blocks.end_confidence, 1.0))

        is_open = mask_of([row.is_open for row in rows], width)
        accepted = accept_by_row(rules, proposal, is_open)
        if quota is not None:
            accepted = accepted | quota(proposal, is_open)
        if self._edit is not None:
            held = padded_ids(canvases)
            editable = ~is_open & (held >= 0) & (held != stats.sampled_ids)
            accepted = accepted | self._edit(proposal, editable)
        return stats, accepted

    def _quota(self, rows: list[_BlockRow]) -> TopK | None:
        tokens = self.blocks.tokens
        if not callable(tokens):
            return None if tokens is None else TopK(tokens, self.blocks.rank_by)
        counts = [tokens(row.progress()) for row in rows]
        checked = [integer("Blocks", "a scheduled number of tokens", x, 0) for x in counts]
        return TopK(by_row(checked), self.blocks.rank_by)


def _spreader(views: Sequence[BlockRow], width: int) -> Callable[[mx.array], mx.array]:
    """A function that moves values at the rows' wanted positions to their places in the block."""
    if all(len(view.positions) == len(view.block) for view in views):
        return lambda array: array
    sources = [[0] * width for _ in views]
    for row, view in zip(sources, views, strict=True):
        for column, offset in enumerate(view.positions):
            row[offset] = column
    indices = mx.array(sources)
    return lambda array: mx.take_along_axis(array, indices, axis=1)


def _lowered(proposal: Proposal, factor: mx.array) -> Proposal:
    """A proposal that is less sure by `factor`, whichever of its scores a rule reads."""
    assert proposal.confidence is not None and proposal.entropy is not None
    return proposal._replace(
        confidence=proposal.confidence * factor,
        entropy=proposal.entropy - mx.log(factor),
        margin=None if proposal.margin is None else proposal.margin * factor,
    )
