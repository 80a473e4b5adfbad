"""mlx-vlm's three diffusion models with tiny random weights, and a tokenizer that fits them."""

import importlib

import mlx.core as mx
import mlx_vlm
from mlx_vlm.tokenizer_utils import NaiveStreamingDetokenizer
from mlx_vlm.utils import StoppingCriteria
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

VOCAB_SIZE = 64
CANVAS_LENGTH = 8
EOS_ID = 1
MASK_ID = 63
PROMPT = "<5> <9> <20> <33>"

_DENSE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "eos_token_id": EOS_ID,
}
_SPARSE = _DENSE | {"num_experts": 4, "moe_intermediate_size": 16}


def _build(model_type, config, seed):
    module = importlib.import_module(f"mlx_vlm.models.{model_type}")
    mx.random.seed(seed)
    model = module.Model(module.ModelConfig.from_dict(config | {"model_type": model_type}))
    model.eval()
    mx.eval(model.parameters())
    return model


def _sharpen(layer, sharpness):
    layer.weight = layer.weight * sharpness


def diffusion_gemma(*, sharpness=1.0, seed=0, **config):
    """`sharpness` scales the logits: at 1 random weights are unsure, and at 10 mostly sure."""
    text_config = _SPARSE | {
        "top_k_experts": 2,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "sliding_window": 16,
    }
    defaults = {"text_config": text_config, "canvas_length": CANVAS_LENGTH, "eos_token_id": EOS_ID}
    model = _build("diffusion_gemma", defaults | config, seed)
    _sharpen(model.model.decoder.norm, sharpness)
    return model


def llada2(*, sharpness=1.0, seed=0, **config):
    defaults = _SPARSE | {
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "pad_token_id": 0,
        "mask_token_id": MASK_ID,
    }
    model = _build("llada2_moe", defaults | config, seed)
    _sharpen(model.language_model.lm_head, sharpness)
    return model


def nemotron(*, sharpness=1.0, seed=0, **config):
    defaults = _DENSE | {
        "mask_token_id": MASK_ID,
        "block_size": CANVAS_LENGTH,
        "default_generation_mode": "diffusion",
    }
    model = _build("nemotron_labs_diffusion", defaults | config, seed)
    _sharpen(model.language_model.diffusion_head, sharpness)
    return model


def tokenizer(vocab_size=VOCAB_SIZE):
    """Token `i` is the word "<i>", so a text spells out its ids."""
    words = Tokenizer(models.WordLevel({f"<{i}>": i for i in range(vocab_size)}, unk_token="<2>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    result = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<0>", eos_token=f"<{EOS_ID}>"
    )
    result.stopping_criteria = StoppingCriteria([EOS_ID], result)
    result.detokenizer = NaiveStreamingDetokenizer(result)
    return result


def generate_ids(model, *, max_tokens=16, seed=0, **options):
    """The ids that `mlx_vlm.generate` writes after PROMPT, by default greedily."""
    vocab_size = getattr(model.config, "text_config", model.config).vocab_size
    options = {"temperature": 0.0, "block_length": CANVAS_LENGTH} | options
    result = mlx_vlm.generate(
        model, tokenizer(vocab_size), PROMPT, max_tokens=max_tokens, seed=seed, **options
    )
    return [int(word.strip("<>")) for word in result.text.split()]
