"""Every architecture of the installed mlx-lm, tiny, in float32 and with random weights.

A model takes the fields that it knows from one config, so a new architecture usually builds as is.
"""

import copy
import importlib
import pkgutil
import re
from pathlib import Path

import mlx.core as mx
import mlx_lm.models
from mlx.utils import tree_map

VOCAB_SIZE = 96
WINDOW = 8
"""The length of each sliding window and attention chunk."""

UNBUILDABLE = {
    "olmo": "it imports the package ai2-olmo",
    "bitnet": "its linear layers are a Metal kernel",
    "muse_spark": "its attention is a Metal kernel",
    "prism_hadamard_qwen35": "it is qwen3_5 with packed 2-bit weights, and has no float32 form",
}

_FIELDS_BY_VALUE = [
    (VOCAB_SIZE, "vocab_size vocab_size_per_layer_input num_vocab"),
    (
        WINDOW,
        """sliding_window sliding_window_size window_size attention_window_size loop_window_size
        attention_chunk_size""",
    ),
    (
        512,
        "max_position_embeddings original_max_position_embeddings model_max_length n_ctx "
        "n_positions block_size",
    ),
    (
        32,
        """hidden_size hidden_dim n_embd d_model model_dim block_dim dim_model_base n_inner
        intermediate_size intermediate_size_mlp ff_intermediate_size ffn_hidden_size block_ff_dim
        dense_intermediate_size moe_intermediate_size moe_hidden_size expert_ffn_hidden_size
        shared_intermediate_size shared_expert_intermediate_size share_expert_dim mamba_d_ssm
        moe_shared_expert_intermediate_size""",
    ),
    (
        16,
        """head_dim global_head_dim swa_head_dim v_head_dim swa_v_head_dim index_head_dim
        hidden_size_per_head kv_channels query_pre_attn_scalar kv_lora_rank q_lora_rank o_lora_rank
        linear_key_head_dim linear_value_head_dim mamba_head_dim mamba_d_head""",
    ),
    (
        8,
        """qk_nope_head_dim qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state
        a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim laurel_rank
        hidden_size_per_layer_input block_multiple_of ffn_dim_divisor""",
    ),
    (
        4,
        """num_experts num_local_experts n_routed_experts moe_num_experts time_step_rank conv_kernel
        mamba_d_conv conv1d_width linear_conv_kernel_dim""",
    ),
    (3, "conv_L_cache"),
    (
        2,
        """num_hidden_layers num_layers n_layer n_layers num_transformer_layers num_attention_heads
        num_heads n_head n_heads swa_num_attention_heads index_n_heads linear_num_value_heads
        mamba_num_heads mamba_n_heads num_experts_per_tok num_experts_per_token moe_topk moe_top_k
        top_k_experts sliding_window_pattern full_attention_interval layer_group_size conv_window
        no_rope_layer_interval attn_layer_period expert_layer_period""",
    ),
    (
        1,
        """num_key_value_heads num_kv_heads n_kv_heads swa_num_key_value_heads num_attention_groups
        linear_num_key_heads n_group n_groups mamba_n_groups topk_group n_shared_experts
        num_shared_experts num_shared_expert first_k_dense_replace num_dense_layers moe_layer_freq
        decoder_sparse_step interleave_moe_layer_step attn_layer_offset expert_layer_offset
        mamba_expand group_norm_size zero_expert_num""",
    ),
    (0, "num_kv_shared_layers"),
    (10000.0, "rope_theta swa_rope_theta rope_local_base_freq rotary_emb_base"),
    (30.0, "final_logit_softcapping logits_soft_cap gegelu_limit"),
    (
        1.0,
        """attention_multiplier embedding_multiplier residual_multiplier output_multiplier
        logits_scaling routed_scaling_factor scale_depth scale_emb block_ffn_dim_multiplier""",
    ),
    (0.5, "partial_rotary_factor rotary_pct"),
    (
        1e-5,
        "rms_norm_eps norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon post_norm_eps",
    ),
    (
        True,
        """norm_topk_prob use_conv_bias use_qk_norm qk_norm use_expert_bias mla_scale_q_lora
        mla_scale_kv_lora linear_allow_neg_eigval""",
    ),
    (
        False,
        """attention_bias mlp_bias use_bias conv_bias use_qkv_bias mamba_proj_bias post_norm
        block_auto_adjust_ff_dim tie_word_embeddings""",
    ),
    ([], "mlp_only_layers"),
    (None, "rope_scaling"),
]
_COMMON = {field: value for value, fields in _FIELDS_BY_VALUE for field in fields.split()}

_ROPE = {"rope_theta": 10000.0}
_SCALED_ROPE = _ROPE | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": WINDOW}
_SLIDING = ["sliding_attention", "full_attention"]
_DELTA = {
    "short_conv_kernel_size": 4,
    "kda_layers": [1],
    "full_attn_layers": [2],
    "num_heads": 2,
    "head_dim": 16,
}
_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}

_SPECIAL = {
    "afm7": {"num_layers": 3, "num_kv_reuse_layers": 1},
    "afmoe exaone_moe gemma3n laguna mellum muse_glimmer olmo3 spark2_5": {"layer_types": _SLIDING},
    "baichuan_m1": {"sliding_window_layers": [0]},
    "dbrx": {
        "attn_config": _ROPE | {"kv_n_heads": 1, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2 minicpm3": {"rope_scaling": {"factor": 1.0}, "num_key_value_heads": 2},
    "deepseek_v32 glm_moe_dsa": _ROUTING
    | {"index_n_heads": 32, "index_topk": WINDOW, "rope_parameters": _ROPE},
    "deepseek_v41": {
        "compress_ratios": [0, 2],
        "kv_source_layer_ids": [1],
        "index_source_layer_ids": [1],
        "index_topk": 64,
        "o_groups": 2,
        "hc_sinkhorn_iters": 2,
    },
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True]},
    "gear": {"num_hidden_layers": 3, "layer_types": ["conv_mixer", *_SLIDING]},
    "gemma3n": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": _SLIDING * 2,
        "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
    },
    "gemma4": {"num_hidden_layers": 4, "num_kv_shared_layers": 2},
    "gemma4_text": {"enable_moe_block": True},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "helium plamo": {"num_key_value_heads": 2, "n_shared_head": 2},
    "hunyuan": {
        "rope_scaling": {"alpha": 1.0, "factor": 1.0, "type": "dynamic"},
        "use_mixed_mlp_moe": True,
        "use_cla": True,
        "cla_share_factor": 2,
    },
    "kimi_k3 kimi_linear": {"linear_attn_config": _DELTA},
    "lfm2 lfm2-vl lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lille-130m": {"n_embd": 64},
    "llama4": {"num_hidden_layers": 4, "num_experts_per_tok": 1},
    "llama4_text": {"no_rope_layers": [1, 0]},
    "longcat_flash": {"attention_method": "MLA", "zero_expert_type": "identity"},
    "longcat_flash_ngram": {"ngram_vocab_size_ratio": 2},
    "mamba2": {"time_step_limit": (0.0, 100.0)},
    "mimo_v2_flash": _ROUTING
    | {
        "hybrid_layer_pattern": [1, 0],
        "moe_layer_freq": [0, 1],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
    },
    "minimax_m3_vl": {
        "moe_layer_freq": [0, 1],
        "layer_types": ["full_attention", "sparse_attention"],
        "index_block_size": 4,
        "index_topk_blocks": 2,
    },
    "ministral3": {"rope_parameters": _SCALED_ROPE, "layer_types": _SLIDING},
    "mistral4": {"rope_parameters": _SCALED_ROPE},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {
        "block_configs": [
            {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.0}},
            {"attention": {"replace_with_linear": True}, "ffn": {"no_op": True}},
        ]
    },
    "nemotron_h": {"num_hidden_layers": 4, "hybrid_override_pattern": "M*-E"},
    "olmo_hybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "openelm": {"num_query_heads": [2, 2], "num_kv_heads": [1, 1], "ffn_multipliers": [1.0, 1.0]},
    "phi3small": {"dense_attention_every_n_layers": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "mellum spark2_5": {"rope_parameters": dict.fromkeys(_SLIDING, _ROPE)},
}


def _defines_model(name):
    source = (Path(mlx_lm.models.__path__[0]) / f"{name}.py").read_text()
    return re.search(r"^class Model\(|import Model\b", source, re.MULTILINE)


NAMES = [
    module.name
    for module in pkgutil.iter_modules(mlx_lm.models.__path__)
    if module.name not in UNBUILDABLE and _defines_model(module.name)
]


def config(name, **overrides):
    """A config that `mlx_lm.load` would accept for the architecture."""
    fields = _COMMON | {"model_type": name}
    for names, special in _SPECIAL.items():
        if name in names.split():
            fields |= special
    fields |= overrides
    return copy.deepcopy(fields | {"text_config": fields})


def build(name, *, seed=0, **overrides):
    """The model of `mlx_lm.models.<name>`. `overrides` replace fields of its config."""
    module = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(seed)
    model = module.Model(module.ModelArgs.from_dict(config(name, **overrides)))
    model.update(tree_map(_stirred, model.parameters()))
    if name == "phi3small":  # It bans fixed ids, and would write past the end of these logits.
        model._dummy_tokenizer_ids = mx.array([VOCAB_SIZE - 1])
    model.eval()
    mx.eval(model.parameters())
    return model


def _stirred(weight):
    """Many weights start at 0 or 1, where a whole layer may have no effect."""
    if not mx.issubdtype(weight.dtype, mx.floating):
        return weight
    return weight.astype(mx.float32) + 0.1 * mx.random.normal(weight.shape)
