"""A row's bookkeeping, shared by the loops: what it has committed, and when it ends."""

import dataclasses
import math
import random
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlx_commit import AcceptanceRule, CommitPolicy
from mlx_commit.decoding.loops.repeats import tokens_before_loop
from mlx_commit.decoding.protocols import TokenIds
from mlx_commit.decoding.results import DecodeError, Step, StepReason, StopReason
from mlx_commit.decoding.sampler.guesses import Guesses, Readout
from mlx_commit.decoding.sampler.passes import PassSampler, is_plain
from mlx_commit.decoding.settings import Sampling, Stopping
from mlx_commit.decoding.views import TokenView


class RowSettings(NamedTuple):
    prompt: TokenIds
    stopping: Stopping
    sampling: Sampling
    commit: CommitPolicy | AcceptanceRule | None


class Row:
    """A prompt and the tokens committed after it."""

    def __init__(self, index: int, settings: RowSettings) -> None:
        self.index = index
        self.prompt, self.stopping, self.sampling, commit = settings
        if isinstance(commit, CommitPolicy) and commit.stop_token_ids:
            stop_ids = dict.fromkeys((*self.stopping.stop_token_ids, *commit.stop_token_ids))
            self.stopping = dataclasses.replace(self.stopping, stop_token_ids=tuple(stop_ids))
        self.generated: list[int] = []
        self.steps = 0
        self.attempts = 0  # the passes since the last that committed a token
        self.stop_reason: StopReason | None = None
        self.was_refused = False
        """Whether the grammar has ever refused a token that a pass had accepted."""
        self._context = self.prompt

    def join(self, sampler: PassSampler, edits_logits: bool) -> None:
        self.sampler = sampler
        self.slot = sampler.add(self.sampling, self.prompt, self.stopping.stop_token_ids)
        self._has_logprobs = edits_logits or not is_plain(self.sampling)

    @property
    def remaining(self) -> int:
        return self.stopping.max_tokens - len(self.generated)

    def context(self, count: int, as_view: bool) -> Any:
        """The prompt and the first `count` tokens after it: a view, or a function for a tuple."""
        return self.shown((), count) if as_view else lambda: self._as_tuple(count)

    def _as_tuple(self, count: int) -> TokenIds:
        self._context += tuple(self.generated[len(self._context) - len(self.prompt) : count])
        return self._context[: len(self.prompt) + count]

    def shown(self, tail: TokenIds, count: int | None = None) -> Sequence[int]:
        """A pass's input: the prompt, the tokens after it or their first `count`, and `tail`."""
        count = len(self.generated) if count is None else count
        return TokenView(self.prompt, self.generated, count, tail)

    def guesses(self, readout: Readout, place: int, width: int, greedy: bool = False) -> Guesses:
        logprobs, top = self._has_logprobs, self.sampling.top_logprobs
        return readout.guesses(place, width, greedy=greedy, logprobs=logprobs, top=top)

    def error(self, problem: str) -> DecodeError:
        """An error at the step that is under way."""
        return DecodeError(self.index, self.steps + 1, problem)

    def check_usable(self, confidence: float, offset: int = 0) -> None:
        if math.isnan(confidence):
            bans = self.sampling.suppress_ids or self.sampling.logit_bias or self.sampling.grammar
            raise self.error(
                f"the logits for token {len(self.generated) + offset + 1} are unusable "
                "(a NaN, +inf, or nothing finite); check the model's weights and dtype"
                + (", and that the grammar and the banned ids leave a token" if bans else "")
            )

    def commit(
        self,
        guesses: Guesses,
        accepted: Sequence[int],
        length: int,
        reason: StepReason,
        shown: Sequence[int],
        guessed: int = 0,
    ) -> Step:
        """Commit the first `length` guesses, unless the row ends or its grammar objects sooner."""
        start, remaining = len(self.generated), self.remaining
        if len(guesses.token_ids) > remaining:
            guesses = guesses.between(0, remaining)
            accepted = [offset for offset in accepted if offset < remaining]
        if length:
            self.stop_reason = self._extend(tuple(guesses.token_ids[:length]))
        committed = len(self.generated) - start
        if self.stop_reason or committed < length:
            accepted = [offset for offset in accepted if offset < committed]
        self.steps += 1
        self.attempts = 0 if committed else self.attempts + 1
        token_ids, confidence, entropy, logprobs, top_logprobs = guesses
        return Step(
            self.index,
            self.steps,
            start,
            token_ids,
            confidence,
            entropy,
            tuple(accepted),
            committed,
            reason,
            self.stop_reason,
            logprobs,
            top_logprobs,
            shown,
            guessed,
            min(committed, length - 1) if guessed else 0,
        )

    def _extend(self, token_ids: TokenIds) -> StopReason | None:
        reason: StopReason | None = None
        stops = [token_ids.index(x) for x in self.stopping.stop_token_ids if x in token_ids]
        if stops:
            token_ids, reason = token_ids[: min(stops) + 1], "stop"
        if (count := tokens_before_loop(self.stopping, self.generated, token_ids)) < len(token_ids):
            token_ids, reason = token_ids[:count], "loop"
        if (count := self.sampler.append(self.slot, token_ids)) < len(token_ids):
            token_ids, reason, self.was_refused = token_ids[:count], None, True
        self.generated += token_ids
        if reason != "stop" and self.sampler.is_complete(self.slot):
            return "grammar"
        return reason or (None if self.remaining else "length")


class RandomIds:
    """Random ids that follow from a row's prompt and seed, never from its batch."""

    def __init__(self, settings: RowSettings, vocab_size: int) -> None:
        self._source = random.Random(f"{settings.sampling.pick_seed()} {settings.prompt}")
        self._vocab_size = vocab_size

    def __call__(self, count: int) -> TokenIds:
        words, vocab_size = array("I", self._source.randbytes(4 * count)), self._vocab_size
        return tuple([word % vocab_size for word in words])
