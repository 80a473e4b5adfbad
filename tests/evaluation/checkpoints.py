"""Small checkpoints on disk."""

import json

import mlx.core as mx
from mlx.utils import tree_flatten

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
    """A random model that mlx-lm loads, without a tokenizer."""
    from mlx_lm.utils import _get_classes

    config = LLAMA | overrides
    model_class, args_class = _get_classes(config)
    mx.random.seed(seed)
    model = model_class(args_class.from_dict(config))
    model.set_dtype(dtype)
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def parameter_bytes(model):
    return sum(array.nbytes for _, array in tree_flatten(model.parameters()))
