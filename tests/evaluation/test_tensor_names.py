import pytest

from mlx_commit.evaluation.tensor_names import kind_of, layer_of, module_key

NAMES = [
    ("model.embed_tokens.weight", "embedding", None),
    ("lm_head.weight", "head", None),
    ("output.weight", "head", None),
    ("model.norm.weight", "norm", None),
    ("model.layers.11.self_attn.q_proj.weight", "attention", ("model.layers", 11)),
    ("model.layers.0.self_attn.q_norm.weight", "norm", ("model.layers", 0)),
    ("model.layers.3.post_attention_layernorm.weight", "norm", ("model.layers", 3)),
    ("model.layers.3.mlp.experts.7.up_proj.weight", "mlp", ("model.layers", 3)),
    ("model.layers.3.mlp.shared_expert.up_proj.weight", "mlp", ("model.layers", 3)),
    ("layers.2.feed_forward.w1.weight", "mlp", ("layers", 2)),
    ("backbone.layers.1.mixer.A_log", "other", ("backbone.layers", 1)),
    # GPT-2
    ("transformer.wte.weight", "embedding", None),
    ("transformer.ln_f.bias", "norm", None),
    ("h.4.ln_1.weight", "norm", ("h", 4)),
    ("transformer.h.4.attn.c_proj.weight", "attention", ("transformer.h", 4)),
    ("transformer.h.4.mlp.c_proj.weight", "mlp", ("transformer.h", 4)),
    # BERT, DistilBERT and ModernBERT
    ("bert.embeddings.word_embeddings.weight", "embedding", None),
    ("bert.embeddings.LayerNorm.gamma", "norm", None),
    ("encoder.layer.1.attention.output.dense.weight", "attention", ("encoder.layer", 1)),
    ("encoder.layer.1.intermediate.dense.weight", "mlp", ("encoder.layer", 1)),
    ("encoder.layer.1.output.dense.weight", "mlp", ("encoder.layer", 1)),
    ("transformer.layer.0.ffn.lin1.weight", "mlp", ("transformer.layer", 0)),
    ("cls.predictions.transform.dense.weight", "head", None),
    ("bert.pooler.dense.weight", "other", None),
    ("decoder.bias", "head", None),
    ("head.dense.weight", "head", None),
    ("model.layers.1.mlp_norm.weight", "norm", ("model.layers", 1)),
    # T5 and Whisper
    ("shared.weight", "embedding", None),
    ("decoder.block.5.layer.1.EncDecAttention.k.weight", "attention", ("decoder.block", 5)),
    ("encoder.block.2.layer.1.DenseReluDense.wi.weight", "mlp", ("encoder.block", 2)),
    ("model.decoder.layers.0.fc1.weight", "mlp", ("model.decoder.layers", 0)),
    ("model.encoder.conv1.weight", "other", None),
    ("proj_out.weight", "head", None),
]


@pytest.mark.parametrize(("name", "kind", "layer"), NAMES)
def test_kind_and_layer(name, kind, layer):
    assert (kind_of(name), layer_of(name)) == (kind, layer)


@pytest.mark.parametrize(
    ("stored", "loaded"),
    [
        ("h.0.mlp.c_fc.weight", "model.h.0.mlp.c_fc"),
        ("model.language_model.embed_tokens.weight", "language_model.model.embed_tokens"),
        ("layers.1.mlp.experts.12.up_proj.weight", "layers.1.mlp.switch_mlp.up_proj"),
        ("layers.1.moe.experts.0.w2.weight", "layers.1.moe.switch_mlp.down_proj"),
    ],
)
def test_a_stored_weight_finds_its_module(stored, loaded):
    assert module_key(stored) == module_key(loaded)
