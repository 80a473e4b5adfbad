import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_vlm.models.bert import bert
from scipy.special import erf
from transformers import ModernBertConfig

from mlx_commit.integrations.encoders import MaskedEncoder, encoder_family
from mlx_commit.integrations.masked import MaskedLM, load_masked
from tests.evaluation.checkpoints import write_masked_model
from tests.integrations import tokenizer_kinds
from tests.integrations.saved_models import modernbert

HEAD_NAMES = {
    "bert": (
        "cls.predictions.transform.dense.weight",
        "cls.predictions.transform.dense.bias",
        "cls.predictions.transform.LayerNorm.gamma",
        "cls.predictions.transform.LayerNorm.beta",
        "cls.predictions.bias",
    ),
    "roberta": (
        "lm_head.dense.weight",
        "lm_head.dense.bias",
        "lm_head.layer_norm.weight",
        "lm_head.layer_norm.bias",
        "lm_head.bias",
    ),
}


@pytest.mark.parametrize("family", HEAD_NAMES)
def test_bert_style_checkpoints_get_their_head(family):
    config = {
        "model_type": family,
        "vocab_size": 12,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "max_position_embeddings": 10,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-5,
    }
    encoder = bert.Model(bert.ModelConfig.from_dict(config))
    weights = {f"{family}.{name}": value for name, value in tree_flatten(encoder.parameters())}
    weights[f"{family}.pooler.dense.bias"] = mx.zeros(8)
    random = np.random.default_rng(0)
    head = [random.normal(size=shape) for shape in [(8, 8), 8, 8, 8, 12]]
    weights |= dict(zip(HEAD_NAMES[family], map(mx.array, head), strict=True))
    model, token_ids = MaskedEncoder(config, weights), mx.array([2, 3, 4, 5])

    dense, dense_bias, scale, shift, bias = head
    x = np.array(model.model(token_ids[None]).last_hidden_state)[0, [1, 3]] @ dense.T + dense_bias
    x = x * (1 + erf(x / np.sqrt(2))) / 2
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + shift
    expected = x @ np.array(encoder.embeddings.word_embeddings.weight).T + bias
    np.testing.assert_allclose(np.array(model(token_ids, mx.array([1, 3]))), expected, atol=1e-4)


@pytest.mark.models
@pytest.mark.parametrize(
    ("text", "words", "expected"),
    [
        ("A  [MASK] ,\tb\r\n[MASK]  ", [" x", " y"], "A  x ,\tb\r\ny  "),
        ("[MASK] e\u0301 [SEP] ﬁ[MASK]", [" The", "ing"], "The e\u0301 [SEP] ﬁing"),
        ("a[MASK][MASK] [MASK]", [" b", " c", "."], "a b c ."),
        ("a [MASK][MASK][MASK]!", ["猫"], "a 猫!"),  # one character in three tokens
        ("a [MASK][MASK][MASK] b [MASK]", [" x"], "a x[MASK][MASK] b [MASK]"),
    ],
)
def test_text_outside_the_holes_comes_back_as_typed(text, words, expected):
    lm = modernbert()
    token_ids = [i for word in words for i in lm.tokenizer.encode(word, add_special_tokens=False)]
    assert lm.render(text, token_ids) == expected


@pytest.mark.models
def test_special_tokens_are_never_filled_in():
    lm = modernbert()
    names = ["[CLS]", "[SEP]", "[PAD]", "[MASK]", "[UNK]", "[unused3]", "<|endoftext|>"]
    (word,) = lm.tokenizer.encode(" word", add_special_tokens=False)
    logits = mx.zeros((1, lm.vocab_size))
    logits[0, mx.array(lm.tokenizer.convert_tokens_to_ids(names))] = 50
    logits[0, word] = 20
    assert lm.fill("a [MASK]", model=lambda *_: logits).finish().result.token_ids == [word]


@pytest.mark.parametrize(
    ("text", "tokens", "expected"),
    [
        ("([MASK])", ["paris"], "(paris)"),
        ('a "[MASK]" a-[MASK]', ["paris", "paris"], 'a "paris" a-paris'),
        ("( [MASK] )", ["paris"], "( paris )"),
        ("a[MASK][MASK]", ["paris", "##ian"], "a parisian"),
        ("a [MASK][MASK][MASK]", ["(", "paris", ")"], "a (paris)"),
        ("(paris[MASK]", [")"], "(paris)"),
        ("巴[MASK][MASK]", ["黎", "黎"], "巴黎黎"),
    ],
)
def test_wordpiece_adds_no_spaces_of_its_own(text, tokens, expected):
    lm = MaskedLM(None, tokenizer_kinds.wordpiece(), {})
    assert lm.render(text, lm.tokenizer.convert_tokens_to_ids(tokens)) == expected


def test_a_config_saved_by_transformers_5_builds_the_same_model(tmp_path):
    def logits():
        return load_masked(tmp_path).model()(tuple(range(4, 40)), (3, 30))

    path = write_masked_model(tmp_path) / "config.json"
    default = logits()
    changes = {"global_rope_theta": 50.0, "local_rope_theta": 5.0, "global_attn_every_n_layers": 2}
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps(config))
    expected = logits()
    saved = ModernBertConfig(**config).to_dict()
    path.write_text(json.dumps({key: saved[key] for key in saved.keys() - changes.keys()}))
    assert mx.array_equal(logits(), expected)
    assert not mx.allclose(default, expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "not yarn"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
    ],
)
def test_a_modernbert_that_cannot_be_built_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        encoder_family({"model_type": "modernbert"} | settings)
