"""One row of a sampler: what it asks for, worked out once, and what the host knows of its text."""

import zlib
from array import array
from collections.abc import Callable, Sequence

import mlx.core as mx

from mlx_commit.contract.constants import INT32_MAX
from mlx_commit.decoding.protocols import TokenIds
from mlx_commit.decoding.sampler.parsers import Parser
from mlx_commit.decoding.settings import Sampling

# A batch's lists are padded to the longest, so a row with more ids than this is drawn apart.
_MOST_SHARED_IDS = 1024
_MOST_SEED_BITS = 4096


class Request:
    def __init__(
        self,
        sampling: Sampling,
        prompt: TokenIds = (),
        stop_ids: Sequence[int] = (),
        vocab: int = INT32_MAX + 1,
    ) -> None:
        self.sampling = sampling
        biases = sampling.logit_bias or {}
        self.suppress_ids = array("i", sampling.suppress_ids)
        self.bias_ids, self.biases = array("i", biases), array("f", biases.values())
        self._highest = {"suppress_ids": max(self.suppress_ids, default=-1)}
        self._highest["logit_bias"] = max(self.bias_ids, default=-1)
        if problem := self.misfit(vocab):
            raise ValueError(problem)

        self.window = min(sampling.repetition_window, INT32_MAX) * sampling.penalizes_recent
        self.prompt_end = prompt[-self.window :] if self.window else ()
        self.has_history = bool(self.window) or sampling.penalizes_output or not sampling.is_greedy
        self.most_tokens = 0  # an upper bound, since the device may know better
        self.unsent: list[int] = []
        """Tokens that the host has appended, and the device has yet to see."""
        self.unread: Callable[[], Sequence[int]] | None = None
        """Reads those that the device has appended, and the parser has yet to see."""

        self._parser = None if sampling.grammar is None else Parser(sampling.grammar, stop_ids)
        if self._parser and self._parser.problem:
            raise ValueError(self._parser.problem)
        self.seed = _seed(sampling)  # Last, so that a refusal leaves MLX's random state alone.

        is_wide = len(self.suppress_ids) + len(biases) + len(self.prompt_end) > _MOST_SHARED_IDS
        self.stand_in = Request(Sampling(softcap=sampling.softcap)) if is_wide else None
        """What holds this row's place in its batch, if its own lists would slow the others."""

    @property
    def parser(self) -> Parser | None:
        """It waits for the tokens that were drawn last."""
        if self._parser and self.unread:
            token_ids, self.unread = self.unread(), None
            for token in token_ids:
                self._parser.take(token)
        return self._parser

    def misfit(self, vocab: int) -> str:
        """The token, if any, that the request names and the logits lack."""
        for name, highest in self._highest.items():
            if highest >= vocab:
                return f"{name} holds {highest}, but ids run from 0 to {vocab - 1}"
        return ""


def _seed(sampling: Sampling) -> mx.array:
    if sampling.seed is None and not sampling.is_greedy:
        seed = mx.random.randint(0, INT32_MAX, dtype=mx.uint32)
        mx.async_eval(seed)  # A lazy array could be used by this thread alone.
        return seed
    if int(sampling.seed or 0).bit_length() > _MOST_SEED_BITS:
        raise ValueError(f"seed has more than {_MOST_SEED_BITS} bits; use a smaller one")
    return mx.array(zlib.crc32(b"%d" % (sampling.seed or 0)), mx.uint32)
