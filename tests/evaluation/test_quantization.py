import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, quantize_model

from mlx_commit.evaluation import quantization
from mlx_commit.evaluation.checkpoint import read_headers
from mlx_commit.evaluation.decoders import quantized_copy
from mlx_commit.evaluation.precision import uniform_plan
from mlx_commit.evaluation.quantization import mlp_predicate, quantize_weights
from mlx_commit.integrations.masked import load_masked
from tests.evaluation.checkpoints import write_causal_model, write_masked_model


def load_float32(folder):
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return model


def test_only_mlp_weights_change_and_their_errors_are_reported(tmp_path):
    model = load_float32(write_causal_model(tmp_path))
    before = dict(tree_flatten(model.parameters()))
    with mx.stream(mx.cpu):
        errors = quantize_weights(model, mlp_predicate(4), mx.bfloat16)
    after = dict(tree_flatten(model.parameters()))
    changed = {name for name in before if not mx.array_equal(before[name], after[name])}
    assert changed == {error.name for error in errors} == {n for n in before if ".mlp." in n}
    for error in errors:
        original, restored = np.array(before[error.name]), np.array(after[error.name])
        mean = np.abs(restored - original).mean()
        assert error.mean_error == pytest.approx(mean, rel=1e-4)
        assert error.relative_error == pytest.approx(mean / np.abs(original).mean(), rel=1e-4)
        assert (error.bits, error.non_finite) == (4, 0)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_logits_are_those_of_the_model_that_mlx_lm_quantises(tmp_path, monkeypatch, on_cpu):
    monkeypatch.setattr(quantization, "on_cpu", lambda: on_cpu)
    folder = write_causal_model(tmp_path)
    theirs, _ = quantize_model(*load_model(folder), 64, 3, quant_predicate=mlp_predicate(3))
    theirs.set_dtype(mx.float32)
    ours, ids = load_float32(folder), mx.array([[1, 2, 3]])
    assert not mx.allclose(ours(ids), theirs(ids), atol=1e-3)
    quantize_weights(ours, mlp_predicate(3), mx.bfloat16)
    assert mx.allclose(ours(ids), theirs(ids), atol=1e-4)
    assert isinstance(ours.layers[0].mlp.up_proj, nn.Linear if on_cpu else nn.QuantizedLinear)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Linear(width, 2)


def test_non_finite_values_are_counted():
    block = Block(64)
    block.mlp.weight[0, 0] = float("inf")
    (error,) = quantize_weights(block, mlp_predicate(8), mx.float32)
    assert 1 <= error.non_finite <= 64
    assert 0 < error.mean_error < 1e-3


def test_what_cannot_be_quantised():
    assert quantize_weights(Block(48), mlp_predicate(4), mx.float32) == []
    with pytest.raises(ValueError, match="cannot have 7 bits"):
        mlp_predicate(7)


def test_a_plan_reaches_both_holders_of_a_tied_weight(tmp_path):
    folder = write_masked_model(tmp_path)
    original = load_masked(folder)
    lm, errors = quantized_copy(original, folder, uniform_plan(read_headers(folder), 4))
    assert {e.name for e in errors} == {h.name for h in read_headers(folder) if len(h.shape) == 2}
    assert mx.array_equal(
        lm.module.decoder.weight, lm.module.model.embeddings.tok_embeddings.weight
    )
    assert not mx.array_equal(lm.module.decoder.weight, original.module.decoder.weight)
