"""Decoder-only models, through mlx-lm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import make_prompt_cache

from mlx_commit.decoding import (
    ModelDrafter,
    PromptLookup,
    TokenView,
    decode_causal_canvas,
    decode_tokens,
)
from mlx_commit.decoding.loops.adapters import CAUSAL_WIDTH
from mlx_commit.integrations.caches.checkpoints import Checkpoint, forgets, trim
from mlx_commit.integrations.caches.limits import draft_limit, rereads
from mlx_commit.integrations.caches.tentative import Tentative
from mlx_commit.integrations.hub.loading import (
    load_tokenizer,
    loading,
    model_folder,
    prepare_weights,
    require_kind,
    with_generation_settings,
)
from mlx_commit.integrations.hub.weights import without_strays
from mlx_commit.integrations.request import Mode, Request, Run
from mlx_commit.integrations.text import PREFILL_CHUNK, TextModel, suppressed

_CHECKPOINT_SPACING = 16


class CachedModel:
    """An mlx-lm model and one cache, as a `CausalModel`. It never predicts `suppress_ids`."""

    reads_views = True

    def __init__(
        self, module: Any, suppress_ids: Sequence[int] = (), vocab_size: int | None = None
    ) -> None:
        self.module, self.vocab_size, self._suppress_ids = module, vocab_size, suppress_ids
        self._start_over()
        self._forgets = forgets(self._cache)

    def _start_over(self) -> None:
        self._cache = make_prompt_cache(self.module)
        self._text: Sequence[int] | None = ()
        self._length = 0  # how much of the text the cache holds
        self._tentative: Tentative | None = None
        self._mark = 0  # the length at which the tentative passes began
        self._checkpoints: list[Checkpoint] = []

    @cached_property
    def trim_limit(self) -> int | None:
        """The longest sequence that a draft may reach, if any. Reading it checks the rollback."""
        limit = draft_limit(self.module, self._cache)
        return None if limit == math.inf else int(limit)

    @cached_property
    def rereads(self) -> bool:
        """Whether taking back part of a draft takes another pass over the rest."""
        return rereads(self.module, self._cache)

    def __call__(self, token_ids: Sequence[int], count: int, /) -> mx.array:
        end = len(token_ids) - count
        self._go_back_to(token_ids, end)
        self._text = None  # until the cache is whole again
        for start in range(self._length, end, PREFILL_CHUNK):
            self._tentative = None
            chunk = list(token_ids[start : min(start + PREFILL_CHUNK, end)])
            self.module(mx.array([chunk]), cache=self._cache)
            # Evaluating the cache alone keeps the prompt out of the output head.
            mx.eval([layer.state for layer in self._cache])
        if isinstance(token_ids, TokenView):
            inputs, guessed = token_ids.last(count), token_ids.guessed
        else:
            token_ids = tuple(token_ids)
            inputs, guessed = mx.array(token_ids[end:]), count - 1
            self._leave_checkpoint(end)
        logits = self._forward(inputs[None], end, guessed)
        self._text, self._length = token_ids, end + count
        return suppressed(logits[0], self._suppress_ids)

    def rewind(self, length: int) -> None:
        """The first `length` tokens stay for good, and the others go."""
        if self._text is not None and length < self._length:
            text, self._text = self._text, None
            self._take_back(length)
            self._text = text
        self._tentative = None

    def _forward(self, inputs: mx.array, start: int, guessed: int) -> mx.array:
        if not guessed:
            self._tentative = None
            logits: mx.array = self.module(inputs, cache=self._cache)
            return logits
        if self._tentative is None or guessed <= inputs.shape[1]:
            self._tentative, self._mark = Tentative(self.module, self._cache), start
        return self._tentative(inputs)

    def _go_back_to(self, token_ids: Sequence[int], end: int) -> None:
        """Drop what the cache does not share with `token_ids[:end]`."""
        text, kept = self._text, min(self._length, end)
        follows = isinstance(token_ids, TokenView) and token_ids.follows(text or ())
        if text is None or not (follows or text[:kept] == tuple(token_ids[:kept])):
            self._start_over()
        elif kept < self._length:
            self.rewind(kept)

    def _take_back(self, length: int) -> None:
        """Leave at most `length` tokens. The next pass reads any that are then missing."""
        self._checkpoints = [point for point in self._checkpoints if point.length <= length]
        if trim(self._cache, self._length - length):
            self._length = length
        elif self._tentative and self._mark <= length and self.trim_limit != 0:
            self._tentative.keep([length - self._mark])
            self._length = length
        elif self._checkpoints and self.trim_limit != 0:
            self._checkpoints[-1].restore()
            self._length = self._checkpoints[-1].length
        else:
            self._start_over()

    def _leave_checkpoint(self, length: int) -> None:
        """A tuple does not say what is a guess, so hold the prompt's end and two late places."""
        points = self._checkpoints
        if self._forgets and (not points or length >= points[-1].length + _CHECKPOINT_SPACING):
            points[1:] = [*points[1:][-1:], Checkpoint(self._cache, length)]


@dataclass
class CausalLM(TextModel):
    """A loaded mlx-lm model. `CausalLM(*mlx_lm.load(name, return_config=True))` wraps your own."""

    def model(self) -> CachedModel:
        """The model with an empty cache."""
        return CachedModel(self.module, self.suppress_ids, self.vocab_size)

    def drafter(self, max_tokens: int = ModelDrafter.max_tokens) -> ModelDrafter:
        """This model as the drafter of a larger one."""
        return ModelDrafter(self.model(), max_tokens, self.context_length)

    def mode_for(self, request: Request) -> Mode:
        if request.mode == "greedy":
            return "greedy"
        if request.mode == "blocks":
            raise ValueError("mode blocks needs a diffusion model; use draft for this one")
        mode = request.mode or ("canvas" if request.shapes_canvas else "draft")
        if mode == "canvas" and self.model().trim_limit == 0:
            raise ValueError(
                "mode canvas takes back tokens in every pass, which this model cannot do; "
                "use mode greedy"
            )
        return mode

    def start(self, request: Request, model: Any = None) -> Run:
        mode, model = self.mode_for(request), model or self.model()
        prompt, stopping, continues = self._prepare(request)
        sampling = request.sampling
        if mode == "canvas":
            decoding = decode_causal_canvas(
                model,
                prompt,
                stopping,
                self.vocab_size,
                commit=request.commit,
                sampling=sampling,
                width=request.width or CAUSAL_WIDTH,
            )
        else:
            lookup = PromptLookup(request.draft_tokens or PromptLookup.max_tokens)
            drafter = (request.drafter or lookup) if mode == "draft" else None
            decoding = decode_tokens(model, prompt, stopping, sampling=sampling, drafter=drafter)
        return Run(mode, decoding, continues)


def load_causal(name: str | Path, *, trust_remote_code: bool = False) -> CausalLM:
    """Load a causal model from a hub name or a folder. `trust_remote_code` runs its own Python."""
    require_kind(name, "causal")
    folder = model_folder(name, trust_remote_code=trust_remote_code)
    with loading(name), without_strays(folder) as checked:
        module, tokenizer, config = mlx_lm.load(
            str(checked),
            tokenizer_config={"trust_remote_code": trust_remote_code},
            lazy=True,
            return_config=True,
            trust_remote_code=trust_remote_code,
        )
        config = with_generation_settings(config, folder, tokenizer)
        return CausalLM(prepare_weights(module), tokenizer, config)


def load_draft_model(
    name: str | Path, target: str | Path, *, trust_remote_code: bool = False
) -> CausalLM:
    """Load a model to draft for `target`, unless their tokenizers give an id different meanings.

    The check reads no weights, so call this before loading `target`.
    """
    for model in (target, name):
        require_kind(model, "causal")
    theirs, ours = (
        {
            i: token
            for token, i in load_tokenizer(model, trust_remote_code=trust_remote_code)
            .get_vocab()
            .items()
        }
        for model in (target, name)
    )
    if clashes := [i for i, token in ours.items() if theirs.get(i, token) != token]:
        first = min(clashes)
        raise ValueError(
            f"{name} cannot draft for {target}: id {first} is {ours[first]!r} to one and "
            f"{theirs[first]!r} to the other; choose a draft model with the same tokenizer"
        )
    return load_causal(name, trust_remote_code=trust_remote_code)
