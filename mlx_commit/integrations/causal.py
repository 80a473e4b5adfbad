"""Decoder-only models, through mlx-lm."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import (
    KVCache,
    can_trim_prompt_cache,
    make_prompt_cache,
    trim_prompt_cache,
)

from mlx_commit.decoding import TokenIds
from mlx_commit.integrations.hub import (
    loading,
    model_folder,
    prepare_weights,
    require_kind,
    with_end_ids,
)
from mlx_commit.integrations.text import PREFILL_CHUNK, TextModel


class CachedModel:
    """An mlx-lm model and one KV cache, as a `CausalModel`."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._cache = make_prompt_cache(module)
        self._cached: TokenIds | None = ()

    @property
    def can_trim(self) -> bool:
        """False with a sliding window or recurrent state, where going back means starting over."""
        return all(isinstance(layer, KVCache) for layer in self._cache)

    def __call__(self, token_ids: TokenIds, count: int, /) -> mx.array:
        context = token_ids[:-count]
        kept = self._rewind(context)
        self._cached = None  # until the cache is whole again
        for start in range(kept, len(context), PREFILL_CHUNK):
            self.module(mx.array([context[start : start + PREFILL_CHUNK]]), cache=self._cache)
            # Evaluating the cache alone keeps the prompt out of the output head.
            mx.eval([layer.state for layer in self._cache])
        logits: mx.array = self.module(mx.array([token_ids[-count:]]), cache=self._cache)
        self._cached = token_ids
        return logits[0]

    def _rewind(self, context: TokenIds) -> int:
        """Drop what the cache does not share with `context`, and say how much is left."""
        if self._cached is not None:
            kept = min(len(self._cached), len(context))
            surplus = len(self._cached) - kept
            shared = self._cached[:kept] == context[:kept]
            if shared and not surplus:
                return kept
            if shared and can_trim_prompt_cache(self._cache):
                trim_prompt_cache(self._cache, surplus)
                return kept
        self._cache = make_prompt_cache(self.module)
        return 0


@dataclass
class CausalLM(TextModel):
    """A loaded mlx-lm model. `CausalLM(*mlx_lm.load(name, return_config=True))` wraps your own."""

    def model(self) -> CachedModel:
        """The model with an empty cache."""
        return CachedModel(self.module)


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
