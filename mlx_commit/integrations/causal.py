"""Decoder-only models, through mlx-lm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import (
    CacheList,
    ChunkedKVCache,
    ConcatenateKVCache,
    can_trim_prompt_cache,
    make_prompt_cache,
    trim_prompt_cache,
)

from mlx_commit.decoding import (
    ModelDrafter,
    PromptLookup,
    TokenView,
    decode_causal_canvas,
    decode_tokens,
)
from mlx_commit.decoding.loops.adapters import CAUSAL_WIDTH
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


class CachedModel:
    """An mlx-lm model and one KV cache, as a `CausalModel`. It never predicts `suppress_ids`."""

    reads_views = True

    def __init__(
        self, module: Any, suppress_ids: Sequence[int] = (), vocab_size: int | None = None
    ) -> None:
        self.module, self.vocab_size, self._suppress_ids = module, vocab_size, suppress_ids
        self._cache = make_prompt_cache(module)
        self._cached: Sequence[int] | None = ()
        windows = (getattr(layer, "max_size", None) for layer in _layers(self._cache))
        self.trim_limit = min((window - 1 for window in windows if window), default=None)
        """With a sliding window, the most tokens from which the cache can still go back."""

    @property
    def can_trim(self) -> bool:
        """False with recurrent state or a full window, where going back means starting over."""
        # A concatenating cache says that it trims, but keeps the keys.
        keeps_keys = any(isinstance(layer, ConcatenateKVCache) for layer in _layers(self._cache))
        return bool(can_trim_prompt_cache(self._cache)) and not keeps_keys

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
        self._cached = token_ids if isinstance(token_ids, TokenView) else tuple(token_ids)
        return suppressed(logits[0], self._suppress_ids)

    def _rewind(self, token_ids: Sequence[int], end: int) -> int:
        """Drop what the cache does not share with `token_ids[:end]`, and say how much is left."""
        if (cached := self._cached) is not None:
            kept = min(len(cached), end)
            surplus = len(cached) - kept
            follows = isinstance(token_ids, TokenView) and token_ids.follows(cached)
            shared = follows or cached[:kept] == tuple(token_ids[:kept])
            if shared and (not surplus or self._trim(surplus, kept)):
                return kept
        self._cache = make_prompt_cache(self.module)
        return 0

    def _trim(self, surplus: int, kept: int) -> bool:
        """Take back `surplus` tokens, if the cache holds all that the next one attends to."""
        for layer in _layers(self._cache):
            is_chunked = isinstance(layer, ChunkedKVCache)
            if is_chunked and layer.start_position > kept - kept % layer.chunk_size:
                return False
        return self.can_trim and bool(trim_prompt_cache(self._cache, surplus) == surplus)


def _layers(cache: Sequence[Any]) -> Iterator[Any]:
    for layer in cache:
        if isinstance(layer, CacheList):
            yield from _layers(layer.caches)
        else:
            yield layer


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
        cached = self.model()
        usual: Mode = "draft" if cached.can_trim else "greedy"
        mode = request.mode or ("canvas" if request.shapes_canvas else usual)
        if mode != "greedy" and not cached.can_trim:
            raise ValueError(
                f"mode {mode} takes back rejected tokens, which this model's recurrent cache "
                "cannot do; use mode greedy"
            )
        if mode == "canvas" and cached.trim_limit is not None:
            raise ValueError(
                "mode canvas takes back tokens in every pass, which this model's sliding cache "
                "cannot do once it is full; use mode draft"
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
