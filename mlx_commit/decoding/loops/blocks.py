"""Block diffusion: refine a fixed block of positions until it is done, then start the next.

Tokens stream out once they and all before them can no longer change.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import mlx.core as mx

from mlx_commit import (
    AcceptanceRule,
    CommitPolicy,
    CommitState,
    Proposal,
    Threshold,
    TokenStats,
    TopK,
    commit_step,
)
from mlx_commit.decoding.checks import check_logits, checked_ids, require_function, require_type
from mlx_commit.decoding.device import mask_of, padded_ids
from mlx_commit.decoding.loops.decision import (
    Commit,
    Decision,
    batched_policy,
    keeping_draws,
    may_read,
    proposal_for,
)
from mlx_commit.decoding.loops.rows import RandomIds, Row, RowSettings
from mlx_commit.decoding.loops.schedules import EarlyStop, Progress
from mlx_commit.decoding.loops.stepping import Advance, BatchDecoding, Loop
from mlx_commit.decoding.protocols import BlockModel, BlockRow, TokenIds
from mlx_commit.decoding.results import Step, StepReason
from mlx_commit.decoding.sampler.guesses import Draws, Guesses, Readout, on_host
from mlx_commit.decoding.settings import GREEDY, Sampling, Stopping
from mlx_commit.decoding.views import DeferredBlockRow, reads_views
from mlx_commit.ops.acceptance import RuleFunction, as_rule
from mlx_commit.ops.arguments import integer, number

Noise = Callable[[int, int], Sequence[int]]

_DEFAULT_RULE = Threshold()
_IDLE_POLICY = CommitPolicy()  # stands in for a row that has a rule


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
        aligned: Blocks are counted from the start of the sequence, as in SDAR, and not from the end
            of the prompt. The first one then has only the positions that the prompt leaves.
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
    aligned: bool = False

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
    noise: Noise | None = None,
) -> BatchDecoding:
    """Continue each prompt block by block. Rows go through their blocks at their own pace.

    Each step accepts what the rule `commit` does, and the best `blocks.tokens`. With neither, the
    rule is `Threshold()`. A policy accepts the first open positions that fit its budget, or jumps
    at once, as on a masked canvas. Tokens are committed as soon as they and all before them can no
    longer change. If accepted tokens never change and there is no early stop, a masked model is
    asked for its open positions only.

    `stopping`, `commit` and `sampling` are as in `decode_canvas`. `noise(row, count)` replaces the
    random ids. It is asked for a whole block, at its start and after each step but the last that
    `blocks.steps` allows.
    """
    loop = _BlockLoop(model, require_type("blocks", blocks, Blocks), noise)
    return BatchDecoding(loop, prompts, stopping, sampling, commit)


class _FixedBlockRow(Row):
    def __init__(
        self, index: int, settings: RowSettings, blocks: Blocks, noise: Noise | None
    ) -> None:
        super().__init__(index, settings)
        self.blocks, self._own_noise = blocks, noise
        if blocks.vocab_size is not None and noise is None:
            self._noise = RandomIds(settings, blocks.vocab_size)
        if blocks.softcap and not self.sampling.softcap:
            self.sampling = dataclasses.replace(self.sampling, softcap=blocks.softcap)
        commit = settings.commit
        self.rule: AcceptanceRule | None = None
        self.policy: CommitPolicy | None = None
        if isinstance(commit, CommitPolicy):
            self.policy = dataclasses.replace(commit, stop_token_ids=(), max_ponder_steps=1)
        elif commit is not None or blocks.tokens is None:
            self.rule = _DEFAULT_RULE if commit is None else commit
        self._start_block()

    def _start_block(self) -> None:
        blocks, self._before = self.blocks, len(self.generated)
        # The positions of this block that the prompt fills.
        self._lead = (len(self.prompt) + self._before) % blocks.width if blocks.aligned else 0
        self.width = min(blocks.width - self._lead, max(self.remaining, blocks.min_width))
        self.max_steps = blocks.steps or (self._lead + self.width) * (2 if blocks.edit else 1)
        self.step = 0
        self.is_open = bytearray([True]) * self.width
        self.block = self._filler()
        self._kept: Guesses | None = None
        self._likeliest: list[TokenIds] = []

    @property
    def streamed(self) -> int:
        """The tokens of this block that are already committed."""
        return len(self.generated) - self._before

    def progress(self) -> Progress:
        # A block takes more than its steps only where a grammar has refused their result.
        step = min(self.step, self.max_steps - 1)
        return Progress(step, self.max_steps, self._lead + self.width, self.is_open.count(True))

    def view(self, as_view: bool) -> BlockRow:
        blocks, positions = self.blocks, range(self.width)
        temperature = blocks.temperature
        if callable(temperature):
            temperature = temperature(self.progress())
            number("Blocks", "a scheduled temperature", temperature, 0, above=True)
        is_sparse = blocks.mask_id is not None and not blocks.may_revise and not blocks.early_stop
        wanted = tuple(itertools.compress(positions, self.is_open) if is_sparse else positions)
        context, remaining = self.context(self._before, as_view), self.remaining + self.streamed
        return DeferredBlockRow(
            self.index, context, self.block, wanted, remaining, self.step, temperature
        )

    def pending(self) -> list[int]:
        """At each position, the token that is accepted but not yet committed, or else -1."""
        held = [-1 if is_open else x for is_open, x in zip(self.is_open, self.block, strict=True)]
        return [-1] * self.streamed + held[self.streamed :]

    def advance(
        self, drawn: Guesses, likeliest: Guesses, mask: list[bool], reason: StepReason
    ) -> Step:
        """Take one step, given its proposals and the positions that `reason` accepted or edited."""
        blocks, start, positions = self.blocks, self.streamed, range(self.width)
        if self.was_refused and self.is_open[start]:
            mask[start] = True  # The grammar will take this token, if no other.
        was_open = list(itertools.compress(positions, self.is_open))
        accepted = list(itertools.compress(positions, mask))
        if math.isnan(sum(drawn.confidence)):
            for offset in positions[start:] if blocks.may_revise else was_open:
                self.check_usable(drawn.confidence[offset], offset - start)
        if self._kept is not None and len(was_open) < self.width:
            kept = (x for x in positions[start:] if not (self.is_open[x] or mask[x]))
            drawn.restore(self._kept, kept)
        for offset in accepted:
            self.is_open[offset] = False
        self.step += 1
        is_last = self.step >= self.max_steps
        filler = () if is_last else self._filler()

        reason = reason if accepted else "wait"
        is_full = blocks.keep_accepted and True not in self.is_open
        is_done = is_full and (blocks.edit is None or not (was_open or accepted))
        if not is_done and (is_last or self._stops_early(likeliest)):
            is_done, reason = True, "block"
            accepted = sorted({*accepted, *was_open})
        guesses = likeliest if is_done and blocks.ends_greedy else drawn
        settled = self.width if is_done else start if blocks.may_revise else self.is_open.index(1)
        offsets = [offset - start for offset in accepted] if start else accepted
        shown = self.shown(self.block, self._before)
        step = self.commit(guesses.between(start), offsets, settled - start, reason, shown)
        if not self.stop_reason and self.streamed == self.width:
            self._start_block()
        elif not self.stop_reason:
            self._go_on(guesses, filler or self._filler(), is_refused=self.streamed < settled)
        return step

    def _go_on(self, guesses: Guesses, filler: TokenIds, is_refused: bool) -> None:
        """Make the block for the next step. What follows a refused token is open again."""
        self._kept, start = guesses, self.streamed
        reopened = bytearray(start).ljust(self.width, b"\1")
        if is_refused:
            self.is_open = reopened
        pairs = zip(self.is_open, filler, guesses.token_ids, strict=True)
        block = [new if is_open else token for is_open, new, token in pairs]
        block[:start] = self.generated[self._before :]
        self.block = tuple(block)
        if not self.blocks.keep_accepted:
            self.is_open = reopened

    def _filler(self) -> TokenIds:
        """What each position of the block holds if it is open."""
        if self.blocks.mask_id is not None:
            return (self.blocks.mask_id,) * self.width
        if self._own_noise is None:
            return self._noise(self.width)
        token_ids = checked_ids("noise", self._own_noise(self.index, self.width))
        if len(token_ids) != self.width:
            raise ValueError(f"noise returned {len(token_ids)} ids, not {self.width}")
        return token_ids

    def _stops_early(self, likeliest: Guesses) -> bool:
        if self.blocks.early_stop is None:
            return False
        self._likeliest.append(tuple(likeliest.token_ids))
        return self.blocks.early_stop.is_met(self._likeliest, likeliest.entropy)


class _BlockLoop(Loop[_FixedBlockRow]):
    def __init__(self, model: BlockModel, blocks: Blocks, noise: Noise | None) -> None:
        super().__init__(model, blocks.mask_id)
        if noise is not None:
            require_function("noise", noise)
        self.blocks, self.noise = blocks, noise
        self._edit = None if blocks.edit is None else as_rule(blocks.edit)
        self._is_scaled = blocks.temperature != 1
        self.edits_logits |= self._is_scaled

    def new_row(self, index: int, settings: RowSettings) -> _FixedBlockRow:
        return _FixedBlockRow(index, settings, self.blocks, self.noise)

    def regroup(self, rows: list[_FixedBlockRow]) -> None:
        self._decision = Decision([row.rule for row in rows])
        self._has_policy = any(row.policy for row in rows)
        self._policies = batched_policy([row.policy or _IDLE_POLICY for row in rows])

    def run_pass(self, rows: list[_FixedBlockRow]) -> Advance[_FixedBlockRow]:
        decision, quota = self._decision, self._quota(rows)
        rules = [*decision.rules, quota, self._edit]
        draws = self._propose(rows, may_read(rules, "margin"))
        judged = draws if self.blocks.end_confidence == 1 else self._doubting_ends(rows, draws)
        proposal = proposal_for(rules, judged, [row.block for row in rows])
        is_open = mask_of([row.is_open for row in rows], draws.stats.entropy.shape[1])
        accepted, lengths, jumps = self._accepted(rows, proposal, is_open, quota), None, None
        if self._has_policy:
            lengths, jumps = self._within_budget(rows, judged.stats)
            accepted = accepted | is_open & (mx.cumsum(is_open, axis=1) <= lengths[:, None])
        with self.clock:
            readout = Readout(draws, accepted, lengths, jumps)
        taken, jumped = ([0] * len(rows) if x is None else on_host(x) for x in (lengths, jumps))
        needs_likeliest = self.blocks.ends_greedy or self.blocks.early_stop is not None

        def advance(place: int, row: _FixedBlockRow) -> Step:
            decision.check(place)
            drawn = likeliest = row.guesses(readout, place, row.width)
            if needs_likeliest:
                likeliest = row.guesses(readout, place, row.width, greedy=True)
            reason: StepReason = "jump" if jumped[place] else "budget" if taken[place] else "rule"
            return row.advance(drawn, likeliest, readout.verdict[place], reason)

        return advance

    def _propose(self, rows: list[_FixedBlockRow], margin: bool) -> Draws:
        """Call the model. The draws are `[batch, width]`."""
        as_view = reads_views(self.model)
        views = tuple(row.view(as_view) for row in rows)
        with self.clock:
            logits = self.model(views)
        check_logits(logits, len(rows), max(len(view.positions) for view in views))
        pending, width = None, max(row.width for row in rows)
        if self.sampler.has_penalties:
            pending = padded_ids([row.pending() for row in rows])[:, None]
            if self.blocks.may_revise:  # A token that is judged again must not penalise itself.
                pending = mx.where(mx.eye(width, dtype=mx.bool_), -1, pending)
        draws = self.sampler.propose(
            logits,
            attempts=[row.attempts for row in rows],
            pending=pending,
            firsts=[view.positions.index(r.streamed) for view, r in zip(views, rows, strict=True)],
            scales=[view.temperature for view in views] if self._is_scaled else None,
            margin=margin,
        )
        return _spread(draws, views, width)

    def _doubting_ends(self, rows: list[_FixedBlockRow], draws: Draws) -> Draws:
        """Draws that are less sure of a stop id, whichever of their scores a rule reads."""
        stats, stop_ids = draws.stats, padded_ids([row.stopping.stop_token_ids for row in rows])
        is_end = mx.equal(stats.sampled_ids[..., None], stop_ids[:, None]).any(axis=-1)
        factor = mx.where(is_end, self.blocks.end_confidence, 1.0)
        stats = stats._replace(
            sampled_confidence=stats.sampled_confidence * factor,
            greedy_confidence=stats.greedy_confidence * factor,
            entropy=stats.entropy - mx.log(factor),
        )
        margin = None if draws.margin is None else draws.margin * factor
        return draws._replace(stats=stats, margin=margin)

    def _within_budget(
        self, rows: list[_FixedBlockRow], stats: TokenStats
    ) -> tuple[mx.array, mx.array]:
        """How many of its open positions each row's policy takes, and whether by a jump."""
        width = stats.entropy.shape[1]
        offsets = [[*itertools.compress(range(width), r.is_open)] if r.policy else [] for r in rows]
        at = padded_ids(offsets, width)
        packed = TokenStats._make(mx.take_along_axis(x, at, 1) for x in keeping_draws(stats))
        state = CommitState.initial(len(rows), width)
        found, _ = commit_step(packed, state, self._policies, valid_mask=at >= 0)
        return found.commit_lengths, found.jump_rows

    def _accepted(
        self, rows: list[_FixedBlockRow], proposal: Proposal, is_open: mx.array, quota: TopK | None
    ) -> mx.array:
        """The positions that take their proposal by a rule."""
        accepted = self._decision(proposal, is_open)
        if quota is not None:
            accepted = accepted | quota(proposal, is_open)
        if self._edit is not None:
            held = padded_ids([row.pending() for row in rows])
            accepted = accepted | self._edit(proposal, (held >= 0) & (held != proposal.token_ids))
        return accepted

    def _quota(self, rows: list[_FixedBlockRow]) -> TopK | None:
        tokens = self.blocks.tokens
        if not callable(tokens):
            return None if tokens is None else TopK(tokens, self.blocks.rank_by)
        name = "a scheduled number of tokens"
        counts = [min(integer("Blocks", name, tokens(r.progress()), 0), r.width) for r in rows]
        return TopK(mx.array(counts), self.blocks.rank_by)


def _spread(draws: Draws, views: Sequence[BlockRow], width: int) -> Draws:
    """Move the draws at the rows' wanted positions to their places in the block."""
    if all(len(view.positions) == len(view.block) for view in views):
        return draws
    sources = [[0] * width for _ in views]
    for row, view in zip(sources, views, strict=True):
        for column, offset in enumerate(view.positions):
            row[offset] = column
    at = mx.array(sources)
    return draws.moved(lambda x: mx.take_along_axis(x, at if x.ndim == 2 else at[..., None], 1))
