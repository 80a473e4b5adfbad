"""mlx-vlm's text encoders with the masked-token heads that it leaves out."""

import re
from typing import Any

import mlx.core as mx
from mlx.nn.layers.activations import gelu
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import LayerNorm
from mlx_vlm.models.bert import bert
from mlx_vlm.models.modernbert import modernbert
from mlx_vlm.models.xlm_roberta import xlm_roberta

_ENCODERS = {
    "modernbert": modernbert,
    "bert": bert,
    "roberta": xlm_roberta,
    "xlm-roberta": xlm_roberta,
}
# Checkpoint names, rewritten in order to those of `MaskedEncoder`.
_RENAMES = {
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^(bert|roberta)\.": "model.",
    r"^(cls\.predictions\.transform|lm_head)\.dense\.": "head.dense.",
    r"^(cls\.predictions\.transform\.LayerNorm|lm_head\.layer_norm)\.": "head.norm.",
    r"^(cls\.predictions|lm_head)\.(decoder\.)?": "decoder.",
}
_ROPE_THETAS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
_UNUSED = re.compile(r"pooler|seq_relationship|position_ids")


class _BertHead(Module):
    def __init__(self, config: Any) -> None:
        Module.__init__(self)
        if config.hidden_act != "gelu":
            raise ValueError(f"only the gelu activation is supported, not {config.hidden_act}")
        self.dense = Linear(config.hidden_size, config.hidden_size)
        self.norm = LayerNorm(config.hidden_size, eps=config.layer_norm_eps)

    def __call__(self, hidden: mx.array) -> mx.array:
        output: mx.array = self.norm(gelu(self.dense(hidden)))
        return output


class MaskedEncoder(Module):
    """An encoder, its prediction head and the output projection, named as in ModernBERT."""

    def __init__(self, config: dict[str, Any], weights: dict[str, mx.array]) -> None:
        Module.__init__(self)
        family = encoder_family(config)
        is_modern = family is modernbert
        settings = family.ModelConfig.from_dict(_modern_config(config) if is_modern else config)
        self.model = family.Model(settings)
        self.head = (modernbert.ModernBertPredictionHead if is_modern else _BertHead)(settings)

        weights = {_rename(key): value for key, value in weights.items() if not _UNUSED.search(key)}
        table = "tok_embeddings" if is_modern else "word_embeddings"
        embedding = f"model.embeddings.{table}.weight"
        # The two are tied, and a checkpoint may hold either.
        tied = weights[embedding if embedding in weights else "decoder.weight"]
        weights = {embedding: tied, "decoder.weight": tied} | weights
        self.decoder = Linear(
            settings.hidden_size, settings.vocab_size, bias="decoder.bias" in weights
        )
        self.load_weights(list(weights.items()))

    def __call__(self, token_ids: mx.array, positions: mx.array) -> mx.array:
        hidden = self.model(token_ids[None]).last_hidden_state[0]
        return self.decoder(self.head(hidden[positions]))


def encoder_family(config: dict[str, Any]) -> Any:
    if config["model_type"] not in _ENCODERS:
        raise ValueError(
            f"masked models of type {config['model_type']} are not supported; "
            f"use one of {', '.join(_ENCODERS)}"
        )
    if config["model_type"] == "modernbert":
        _modern_config(config)  # refuses now what could not be built after the download
    return _ENCODERS[config["model_type"]]


def _modern_config(config: dict[str, Any]) -> dict[str, Any]:
    """A ModernBERT config in the words of transformers 4, which are all that mlx-vlm reads."""
    config = dict(config)
    for layers, key in _ROPE_THETAS.items():
        rope = (config.get("rope_parameters") or {}).get(layers) or {}
        rope = rope | (config.get("rope_scaling") or {})
        if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
            raise ValueError(f"only the default rope_type is supported, not {kind}")
        if "rope_theta" in rope:
            config[key] = rope["rope_theta"]
    if layer_types := config.get("layer_types"):
        full = [i for i, kind in enumerate(layer_types) if kind == "full_attention"]
        every = full[1] if len(full) > 1 else len(layer_types)
        if full != list(range(0, len(layer_types), every)):
            raise ValueError("layer_types must have full attention at layer 0 and at equal steps")
        config["global_attn_every_n_layers"] = every
    return config


def _rename(key: str) -> str:
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key
