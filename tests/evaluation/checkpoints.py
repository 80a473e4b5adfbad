"""Small checkpoints on disk."""

import json

import mlx.core as mx
from mlx.utils import tree_flatten

MASK_ID = 3
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
    "vocab_size": 96,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}


def write_tensors(path, shapes, dtype=mx.float16):
    tensors = {
        name: mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    mx.save_safetensors(str(path), tensors)
    return path


def write_causal_model(folder, dtype=mx.bfloat16, seed=0, **overrides):
    """A random model that mlx-lm loads."""
    from mlx_lm.utils import _get_classes

    config = LLAMA | overrides
    model_class, args_class = _get_classes(config)
    mx.random.seed(seed)
    model = model_class(args_class.from_dict(config))
    model.set_dtype(dtype)
    return _write_model(folder, dict(tree_flatten(model.parameters())), config)


def write_masked_model(folder):
    """A random ModernBERT, with its output projection tied to its embedding."""
    from mlx_vlm.models.modernbert import modernbert

    config = LLAMA | {"model_type": "modernbert", "architectures": ["ModernBertForMaskedLM"]}
    settings = modernbert.ModelConfig.from_dict(config)
    mx.random.seed(0)
    parts = {
        "model": modernbert.Model(settings).parameters(),
        "head": modernbert.ModernBertPredictionHead(settings).parameters(),
    }
    return _write_model(folder, dict(tree_flatten(parts)), config)


def word_tokenizer(vocab_size=LLAMA["vocab_size"]):
    """Token `i` is the word "<i>"."""
    from tests.integrations.tiny_models import tokenizer

    words = tokenizer(vocab_size)
    words.add_special_tokens({"mask_token": f"<{MASK_ID}>"})
    return words


def write_suite(path, texts):
    lines = [{"id": f"p{i}", "level": i % 5 + 1, "prompt": text} for i, text in enumerate(texts)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def _write_model(folder, weights, config):
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    word_tokenizer(config["vocab_size"]).save_pretrained(folder)
    return folder


def parameter_bytes(model):
    return sum(array.nbytes for _, array in tree_flatten(model.parameters()))
