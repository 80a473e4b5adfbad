"""A row's bookkeeping, shared by the loops: what it has committed, and when it ends."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlx_commit.decoding.checks import checked_ids, require_type
from mlx_commit.decoding.protocols import TokenIds
from mlx_commit.decoding.results import DecodeError, Reason, Step, StopReason
from mlx_commit.decoding.settings import Sampling, Stopping


class Guesses(NamedTuple):
    """What a step made of each of a row's positions. Each is a tuple or a row of a `Table`."""

    token_ids: Any
    confidence: Any
    entropy: Any

    def between(self, start: int, end: int) -> "Guesses":
        return Guesses(
            self.token_ids[start:end], self.confidence[start:end], self.entropy[start:end]
        )


class Row:
    """A prompt and the tokens committed after it."""

    def __init__(
        self, index: int, prompt: Sequence[int], stopping: Stopping, sampling: Sampling
    ) -> None:
        self.index = index
        self.prompt = checked_ids("a prompt", prompt)
        self.stopping = require_type("stopping", stopping, Stopping)
        self.sampling = require_type("sampling", sampling, Sampling)
        self.generated: list[int] = []
        self.steps = 0
        self.stop_reason: StopReason | None = None

    @property
    def remaining(self) -> int:
        return self.stopping.max_tokens - len(self.generated)

    def error(self, problem: str) -> DecodeError:
        """An error at the step that is under way."""
        return DecodeError(self.index, self.steps + 1, problem)

    def check_usable(self, confidence: float, offset: int = 0) -> None:
        if math.isnan(confidence):
            raise self.error(
                f"the logits for token {len(self.generated) + offset + 1} are unusable "
                "(a NaN, +inf, or nothing finite); check the model's weights and dtype"
            )

    def commit(
        self, guesses: Guesses, accepted: Sequence[int], length: int, reason: Reason
    ) -> Step:
        """Commit the first `length` guesses, or as many as come before the row ends."""
        start, remaining = len(self.generated), self.remaining
        if len(guesses.token_ids) > remaining:
            guesses = guesses.between(0, remaining)
            accepted = [offset for offset in accepted if offset < remaining]
        if length:
            self.stop_reason = self._extend(tuple(guesses.token_ids[:length]))
            length = len(self.generated) - start
        if self.stop_reason:
            accepted = [offset for offset in accepted if offset < length]
        self.steps += 1
        return Step(
            self.index,
            self.steps,
            start,
            *guesses,
            tuple(accepted),
            length,
            reason,
            self.stop_reason,
        )

    def _extend(self, token_ids: TokenIds) -> StopReason | None:
        stopping = self.stopping
        stops = [token_ids.index(token) for token in stopping.stop_token_ids if token in token_ids]
        if stops:
            token_ids = token_ids[: min(stops) + 1]
        if stopping.may_loop(self.generated, token_ids):
            for token in token_ids:
                if stopping.is_loop(self.generated, token):
                    return "loop"
                self.generated.append(token)
        else:
            self.generated += token_ids
        return "stop" if stops else None if self.remaining else "length"
