"""Decoder-only models, through mlx-lm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import (
    CacheList,
    can_trim_prompt_cache,
    make_prompt_cache,
    trim_prompt_cache,
)

from mlx_commit.decoding import PromptLookup, TokenView, decode_causal_canvas, decode_tokens
from mlx_commit.decoding.adapters import CAUSAL_WIDTH
from mlx_commit.integrations.hub import (
    loading,
    model_folder,
    prepare_weights,
    require_kind,
    with_end_ids,
)
from mlx_commit.integrations.request import Mode, Request, Run
from mlx_commit.integrations.text import PREFILL_CHUNK, TextModel, judged_at


class CachedModel:
    """An mlx-lm model and one KV cache, as a `CausalModel`."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._cache = make_prompt_cache(module)
        self._cached: Sequence[int] | None = ()
        self.trim_limit = min(_trim_limits(self._cache), default=None)
        """With a sliding window, the most tokens from which the cache can still go back."""

    @property
    def can_trim(self) -> bool:
        """False with recurrent state or a full window, where going back means starting over."""
        return bool(can_trim_prompt_cache(self._cache))

    @property
    def reads_views(self) -> bool:
        """True, unless a subclass has a call of its own, which may expect tuples."""
        return type(self).__call__ is CachedModel.__call__

    def __call__(self, token_ids: Sequence[int], count: int, /) -> mx.array:
        end = len(token_ids) - count
        kept = self._rewind(token_ids, end)
        self._cached = None  # until the cache is whole again
        for start in range(kept, end, PREFILL_CHUNK):
            chunk = list(token_ids[start : min(start + PREFILL_CHUNK, end)])
            self.module(mx.array([chunk]), cache=self._cache)
            # Evaluating the cache alone keeps the prompt out of the output head.
            mx.eval([layer.state for layer in self._cache])
        if isinstance(token_ids, TokenView):
            inputs = token_ids.last(count)
        else:
            inputs = mx.array(list(token_ids[end:]))
        logits: mx.array = self.module(inputs[None], cache=self._cache)
        self._cached = token_ids
        return logits[0]

    def _rewind(self, token_ids: Sequence[int], end: int) -> int:
        """Drop what the cache does not share with `token_ids[:end]`, and say how much is left."""
        if (cached := self._cached) is not None:
            kept = min(len(cached), end)
            surplus = len(cached) - kept
            follows = isinstance(token_ids, TokenView) and token_ids.follows(cached)
            shared = follows or cached[:kept] == token_ids[:kept]
            if shared and (not surplus or trim_prompt_cache(self._cache, surplus) == surplus):
                return kept
        self._cache = make_prompt_cache(self.module)
        return 0


def _trim_limits(layers: Sequence[Any]) -> Iterator[int]:
    for layer in layers:
        if isinstance(layer, CacheList):
            yield from _trim_limits(layer.caches)
        elif window := getattr(layer, "max_size", None):
            yield window - 1


@dataclass
class CausalLM(TextModel):
    """A loaded mlx-lm model. `CausalLM(*mlx_lm.load(name, return_config=True))` wraps your own."""

    def model(self) -> CachedModel:
        """The model with an empty cache."""
        return CachedModel(self.module)

    def mode_for(self, request: Request) -> Mode:
        if request.mode == "greedy":
            return "greedy"
        if request.mode == "blocks":
            raise ValueError("--mode blocks needs a diffusion model; use draft for this one")
        cached = self.model()
        usual: Mode = "draft" if cached.can_trim else "greedy"
        mode = request.mode or ("canvas" if request.shapes_canvas else usual)
        if mode != "greedy" and not cached.can_trim:
            raise ValueError(
                f"--mode {mode} takes back rejected tokens, which this model's recurrent cache "
                "cannot do; use --mode greedy"
            )
        if mode == "canvas" and cached.trim_limit is not None:
            raise ValueError(
                "--mode canvas takes back tokens in every pass, which this model's sliding cache "
                "cannot do once it is full; use --mode draft"
            )
        return mode

    def start(self, request: Request, model: Any = None) -> Run:
        mode, model = self.mode_for(request), model or self.model()
        prompt, stopping, continues = self._prepare(request)
        sampling = judged_at(1.0, request.sampling)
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
            drafter = PromptLookup(request.draft_tokens) if mode == "draft" else None
            decoding = decode_tokens(model, prompt, stopping, sampling=sampling, drafter=drafter)
        return Run(mode, decoding, continues)


def load_causal(name: str | Path, *, trust_remote_code: bool = False) -> CausalLM:
    """Load a causal model from a hub name or a folder. `trust_remote_code` runs its own Python."""
    require_kind(name, "causal")
    folder = model_folder(name, trust_remote_code=trust_remote_code)
    with loading(name):
        module, tokenizer, config = mlx_lm.load(
            str(folder),
            tokenizer_config={"trust_remote_code": trust_remote_code},
            lazy=True,
            return_config=True,
            trust_remote_code=trust_remote_code,
        )
        return CausalLM(prepare_weights(module), tokenizer, with_end_ids(config, folder, tokenizer))
