"""Tiny checkpoints on disk, and the real models that the loops are tested on."""

import functools
import json

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from mlx_vlm.models.bert import bert

from mlx_commit.integrations.causal import load_causal
from mlx_commit.integrations.masked import load_masked
from tests.integrations import tiny_models, tokenizer_kinds
from tests.requirements import require_model

MODERNBERT = "answerdotai/ModernBERT-base"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The tests hold for either size, since a mirror of the hub may lack one.
SMOLLMS = SMOLLM, "HuggingFaceTB/SmolLM2-360M-Instruct"
WHISPER = "openai/whisper-tiny"


@functools.cache
def modernbert():
    return load_masked(require_model(MODERNBERT))


@functools.cache
def smollm():
    return load_causal(require_model(*SMOLLMS))


def save(folder, config, weights, tokenizer=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (tokenizer or tiny_models.tokenizer()).save_pretrained(folder)
    return folder


def save_llama(folder, **settings):
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": tiny_models.VOCAB_SIZE,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 48,
        "tie_word_embeddings": False,
        "eos_token_id": tiny_models.EOS_ID,
    } | settings
    mx.random.seed(1)
    model = llama.Model(llama.ModelArgs.from_dict(config))
    return save(folder, config, dict(tree_flatten(model.parameters())))


def save_sliding_llama(folder):
    return save_llama(folder, layer_types=["sliding_attention", "full_attention"], sliding_window=4)


def save_bert(folder):
    tokenizer = tokenizer_kinds.wordpiece()
    config = {
        "model_type": "bert",
        "architectures": ["BertForMaskedLM"],
        "vocab_size": len(tokenizer),
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "max_position_embeddings": 600,
    }
    mx.random.seed(1)
    encoder = bert.Model(bert.ModelConfig.from_dict(config))
    weights = dict(tree_flatten(encoder.parameters(), prefix=".bert"))
    head = {"dense.weight": mx.eye(8), "LayerNorm.weight": mx.ones(8)}
    head |= {"dense.bias": mx.zeros(8), "LayerNorm.bias": mx.zeros(8)}
    weights |= {f"cls.predictions.transform.{name}": value for name, value in head.items()}
    return save(folder, config, weights, tokenizer)


def save_diffusion_gemma(folder):
    model = tiny_models.diffusion_gemma(sharpness=10)
    config = {
        "model_type": "diffusion_gemma",
        "text_config": vars(model.config.text_config),
        "canvas_length": model.config.canvas_length,
        "vision_config": None,
    }
    return save(folder, config, dict(tree_flatten(model.parameters())))
