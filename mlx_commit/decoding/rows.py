"""The host's side of a step, shared by the loops: one read-back, then each row's bookkeeping."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_commit.decoding.protocols import TokenIds
from mlx_commit.decoding.results import DecodeError, Reason, Step, StopReason
from mlx_commit.decoding.settings import Stopping


class Guess(NamedTuple):
    """What a step made of one position."""

    token: int
    confidence: float
    entropy: float
    accepted: bool
    jumped: bool


def read_back(
    token_ids: mx.array,
    confidence: mx.array,
    entropy: mx.array,
    accepted: mx.array,
    jumped: mx.array | bool = False,
) -> list[list[Guess]]:
    """Bring a step's `[batch, width]` outputs to the host, in one transfer."""
    fields = mx.broadcast_arrays(token_ids, confidence, entropy, accepted, mx.array(jumped))
    # float32 is exact for ids up to 2^24, far past any vocabulary.
    rows: Any = mx.stack([field.astype(mx.float32) for field in fields], axis=-1).tolist()
    return [[Guess(int(t), c, e, bool(a), bool(j)) for t, c, e, a, j in row] for row in rows]


def check_logits(logits: mx.array, *leading: int) -> None:
    if logits.shape[:-1] != leading:
        expected = ", ".join(map(str, leading))
        raise ValueError(
            f"the model returned logits of shape {list(logits.shape)}, not [{expected}, vocab]"
        )


class Row:
    """A prompt and the tokens committed after it."""

    def __init__(self, index: int, prompt: Sequence[int], stopping: Stopping) -> None:
        self.index = index
        self.prompt = tuple(int(token) for token in prompt)
        self.stopping = stopping
        self.generated: list[int] = []
        self.steps = 0
        self.stop_reason: StopReason | None = None

    @property
    def context(self) -> TokenIds:
        return (*self.prompt, *self.generated)

    @property
    def remaining(self) -> int:
        return self.stopping.max_tokens - len(self.generated)

    def error(self, problem: str) -> DecodeError:
        """An error at the step that is under way."""
        return DecodeError(self.index, self.steps + 1, problem)

    def check_usable(self, guesses: Sequence[Guess]) -> None:
        if math.isnan(guesses[0].confidence):
            raise self.error(
                f"the logits for token {len(self.generated) + 1} are unusable "
                "(a NaN, +inf, or nothing finite); check the model's weights and dtype"
            )

    def commit(self, guesses: Sequence[Guess], length: int, reason: Reason) -> Step:
        """Commit the first `length` guesses, or as many as come before the row ends."""
        start = len(self.generated)
        for guess in guesses[:length]:
            self.stop_reason = self._append(guess.token)
            if self.stop_reason:
                break
        length = len(self.generated) - start
        reachable = guesses[:length] if self.stop_reason else guesses
        self.steps += 1
        return Step(
            row=self.index,
            number=self.steps,
            start=start,
            proposal=tuple(guess.token for guess in guesses),
            confidence=tuple(guess.confidence for guess in guesses),
            entropy=tuple(guess.entropy for guess in guesses),
            accepted=tuple(offset for offset, guess in enumerate(reachable) if guess.accepted),
            length=length,
            reason=reason,
            stop_reason=self.stop_reason,
        )

    def _append(self, token: int) -> StopReason | None:
        if self.stopping.is_loop(self.generated, token):
            return "loop"
        self.generated.append(token)
        if token in self.stopping.stop_token_ids:
            return "stop"
        return None if self.remaining else "length"
