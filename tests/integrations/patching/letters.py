"""A tiny saved model that writes lowercase letters, soon repeats itself, and never ends.

It has every byte too, and markers for thoughts and tools, which a bias or a grammar can bring out.
"""

import json
import string

import mlx.core as mx

from tests.integrations import saved_models, tokenizer_kinds

MARKERS = "<think>", "</think>", "<tool_call>", "</tool_call>"
END = "<|end|>"
_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}:{% endfor %}"
    "{% if opens %}<think>{% elif not enable_thinking %}<think>\n</think>\n{% endif %}"
)


def tokenizer():
    result = tokenizer_kinds.byte_level()
    result.add_tokens(list(MARKERS))
    result.add_special_tokens({"eos_token": END})
    result.chat_template = _TEMPLATE
    return result


def save(folder, attention=0.05):
    """With less `attention`, the last token says more about the next."""
    words = tokenizer()
    saved_models.save_llama(
        folder, vocab_size=len(words), eos_token_id=words.eos_token_id, max_position_embeddings=4096
    )
    weights = mx.load(str(folder / "model.safetensors"))
    is_letter = mx.zeros((len(words), 1))
    is_letter[mx.array(words.encode(string.ascii_lowercase))] = 8
    weights["lm_head.weight"] *= is_letter
    weights |= {name: x * attention for name, x in weights.items() if "o_proj" in name}
    mx.eval(weights)
    saved_models.save(folder, json.loads((folder / "config.json").read_text()), weights, words)
    settings = folder / "tokenizer_config.json"
    tools = {"tool_parser_type": "json_tools"}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | tools))
    return str(folder)


def bias(by_text):
    """A `logit_bias` for texts of one token each."""
    words = tokenizer()
    return {str(words.encode(text)[0]): value for text, value in by_text.items()}
