import itertools
import json

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, quantize_model, save_model

from mlx_commit.evaluation.checkpoint import TensorHeader, read_headers
from mlx_commit.evaluation.decoders import load_model as load_any
from mlx_commit.evaluation.decoders import quantized_copy
from mlx_commit.evaluation.importance import rank_tensors
from mlx_commit.evaluation.precision import (
    PrecisionPlan,
    plan_precision,
    uniform_plan,
    widest_uniform_bits,
)
from tests.evaluation.checkpoints import parameter_bytes, write_causal_model, write_tensors
from tests.integrations import saved_models, tiny_models

MIXTRAL = {"model_type": "mixtral", "num_local_experts": 3, "tie_word_embeddings": False}


def write_separate_experts(folder):
    """A mixture of experts as transformers stores it, one tensor an expert."""
    file = str(write_causal_model(folder, **MIXTRAL) / "model.safetensors")
    tensors = mx.load(file)
    for name in [name for name in tensors if "switch_mlp" in name]:
        prefix, _, projection, _ = name.rsplit(".", 3)
        stored = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}[projection]
        for index, expert in enumerate(tensors.pop(name)):
            tensors[f"{prefix}.experts.{index}.{stored}.weight"] = expert
    mx.eval(tensors)
    mx.save_safetensors(file, tensors)
    return folder


GEMMA = {
    "model_type": "gemma4_text",
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "head_dim": 32,
    "global_head_dim": 32,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
}
GRANITE = MIXTRAL | {
    "model_type": "granitemoe",
    "num_experts_per_tok": 2,
    "attention_bias": False,
    "rope_theta": 1e4,
    **dict.fromkeys(["logits_scaling", "attention_multiplier"], 1.0),
    **dict.fromkeys(["embedding_multiplier", "residual_multiplier"], 1.0),
}


def write_fused_experts(folder, config, stacked, gate_up, down):
    """All experts of a layer in two tensors, one with both the gate and the up projection."""
    file = str(write_causal_model(folder, **config) / "model.safetensors")
    tensors = mx.load(file)
    for block in {name.partition(stacked)[0] for name in tensors if stacked in name}:
        parts = [tensors.pop(f"{block}{stacked}.{n}_proj.weight") for n in ("gate", "up", "down")]
        tensors |= {block + gate_up: mx.concatenate(parts[:2], axis=1), block + down: parts[2]}
    mx.eval(tensors)
    mx.save_safetensors(file, tensors)
    return folder


MODELS = {
    "Gemma 4's fused experts": lambda folder: write_fused_experts(
        folder, GEMMA, "experts.switch_glu", "experts.gate_up_proj", "experts.down_proj"
    ),
    "Gemma 4 as converted": lambda folder: write_causal_model(folder, **GEMMA),
    "Granite's fused experts": lambda folder: write_fused_experts(
        folder, GRANITE, "switch_mlp", "input_linear.weight", "output_linear.weight"
    ),
    "tied": write_causal_model,
    "untied": lambda folder: write_causal_model(folder, mx.float32, tie_word_embeddings=False),
    "odd rows": lambda folder: write_causal_model(folder, intermediate_size=96),
    "stacked experts": lambda folder: write_causal_model(folder, **MIXTRAL),
    "separate experts": write_separate_experts,
}


def size_range(headers):
    return uniform_plan(headers, 2).nbytes, sum(header.nbytes for header in headers)


@pytest.mark.parametrize("share", [0, 0.15, 0.6, 1])
@pytest.mark.parametrize("name", MODELS)
def test_mlx_lm_quantises_to_the_planned_size(tmp_path, name, share):
    folder = MODELS[name](tmp_path)
    smallest, largest = size_range(read_headers(folder))
    budget = int(smallest + share * (largest - smallest))
    plan = plan_precision(rank_tensors(folder), budget)
    model, _ = quantize_model(*load_model(folder), None, None, quant_predicate=plan)
    assert parameter_bytes(model) == plan.nbytes
    assert 0.9 * budget < plan.nbytes <= budget


def test_important_weights_never_have_fewer_bits(tmp_path):
    folder = write_causal_model(tmp_path, vocab_size=2000, num_hidden_layers=8)
    ranking = rank_tensors(folder)
    matrices = [entry for entry in ranking if len(entry.tensor.shape) == 2]
    smallest, largest = size_range(read_headers(folder))
    spreads = []
    for budget in range(smallest, largest, (largest - smallest) // 60):
        plan = plan_precision(ranking, budget)
        assert plan.nbytes <= budget
        bits = [(entry.score, plan.bits_of(entry.tensor) or 16) for entry in matrices]
        assert all(a[1] >= b[1] for a, b in itertools.combinations(bits, 2) if a[0] > b[0])
        spreads.append(bits[0][1] - bits[-1][1])
    assert sum(spread > 0 for spread in spreads) > 50


def test_a_budget_that_cannot_be_met(tmp_path):
    shapes = {"layers.0.mlp.up.weight": (10, 128), "layers.0.mlp.up.bias": (10,)}
    ranking = rank_tensors(write_tensors(tmp_path / "model.safetensors", shapes))
    least = 1280 * 2 // 8 + 20 * 2 * 2 + 10 * 2
    assert plan_precision(ranking, least).bits == {"layers.0.mlp.up": 2}
    with pytest.raises(ValueError, match=f"cannot be met.* {least} bytes"):
        plan_precision(ranking, least - 1)


def test_widest_uniform(tmp_path):
    headers = read_headers(write_tensors(tmp_path / "model.safetensors", {"a.weight": (1, 64)}))
    widths = [widest_uniform_bits(headers, budget) for budget in (20, 35, 36, 127, 128)]
    assert widths == [2, 3, 4, 8, None]


def test_a_quantised_checkpoint_is_ranked_but_not_planned_or_measured(tmp_path):
    model, _ = quantize_model(*load_model(write_causal_model(tmp_path / "original")), 64, 4)
    size = parameter_bytes(model)
    save_model(tmp_path / "packed", model)
    ranking = rank_tensors(tmp_path / "packed")
    assert sum(entry.tensor.nbytes for entry in ranking) == size
    assert len(ranking) == len(read_headers(tmp_path / "original"))
    with pytest.raises(ValueError, match="already quantised"):
        plan_precision(ranking, 10**9)
    with pytest.raises(ValueError, match="already quantised"):
        rank_tensors(tmp_path / "packed", measure=True)


def test_a_module_that_the_plan_does_not_know():
    with pytest.raises(ValueError, match=r"no entry for model\.other"):
        PrecisionPlan({"known": 4}, 1)("model.other", nn.Linear(64, 1))


def test_save_and_load(tmp_path):
    plan, file = PrecisionPlan({"a": 4, "b": None}, 99), tmp_path / "plan.json"
    plan.save(file)
    assert json.loads(file.read_text())["version"] == 1
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert PrecisionPlan.load(file) == plan


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Cannot read the precision plan"),
        ("[]", "one JSON object"),
        ('{"version": 2, "nbytes": 1, "bits": {}}', "version is 2"),
        ('{"version": 1, "nbytes": 1, "bits": {}, "bitz": 1}', "unknown key 'bitz'"),
        ('{"version": 1, "bits": {}}', "nbytes"),
        ('{"version": 1, "nbytes": 1, "bits": {"a": 7}}', "'a' has 7 bits"),
    ],
)
def test_a_bad_plan_file(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        PrecisionPlan.load(tmp_path / "plan.json")


def test_diffusion_gemmas_fused_experts_are_planned_and_quantised(tmp_path):
    text = vars(tiny_models.diffusion_gemma().config.text_config)
    text |= {"hidden_size": 64, "moe_intermediate_size": 64}
    model = tiny_models.diffusion_gemma(text_config=text)
    tensors = {
        name.removesuffix(".weight") if ".experts." in name else name: value
        for name, value in tree_flatten(model.parameters())
    }
    config = {"model_type": "diffusion_gemma", "text_config": text, "vision_config": None}
    folder = saved_models.save(tmp_path, config, tensors)
    plan = uniform_plan(read_headers(folder), 4)
    assert plan.bits["decoder.layers.0.experts.gate_up_proj"] == 4
    original = load_any(folder)
    lm, errors = quantized_copy(original, folder, plan)
    backbone = lm.module.model
    assert backbone.encoder.decoder is backbone.decoder is not original.module.model.decoder
    assert sum(".experts." in error.name for error in errors) == 4
    nn.quantize(model, class_predicate=plan)
    assert parameter_bytes(model) == plan.nbytes


@pytest.mark.parametrize(
    ("gate_up", "down"), [((4, 192, 128), (4, 128, 96)), ((4, 128, 192), (4, 96, 128))]
)
def test_transposed_experts_are_judged_by_their_rows(gate_up, down):
    headers = [
        TensorHeader("mlp.experts.gate_up_proj", "BF16", gate_up, 2 * 4 * 128 * 192),
        TensorHeader("mlp.experts.down_proj", "BF16", down, 2 * 4 * 128 * 96),
    ]
    expected = {"mlp.experts.gate_up_proj": 4, "mlp.experts.down_proj": None}
    assert uniform_plan(headers, 4).bits == expected
