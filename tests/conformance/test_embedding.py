"""``expected_embedding``, exact and sparse."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn

from mlx_commit import expected_embedding
from tests.oracle.embedding import sparse_weights

from .arrays import INF, NAN, assert_same, assert_values, each_float_type, to_mlx, to_numpy
from .logits import expected_for, varied_logits
from .test_filters import label

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.numerics]

VOCAB, DIM = 2200, 128
# In the other rows, points fall exactly on the boundaries between equal tokens.
ROWS = ["normal", "peaked", "heavy-tailed", "rising", "falling", "all-negative", "mostly-masked"]


def random_table(vocab=VOCAB, dim=DIM, dtype=mx.float32):
    return mx.random.normal((vocab, dim), key=mx.random.key(1)).astype(dtype)


def layer(kind, dtype=mx.float32, **quantization):
    module = nn.Embedding(VOCAB, DIM) if kind == "embedding" else nn.Linear(DIM, VOCAB)
    module.weight = random_table(dtype=dtype)
    if not quantization:
        return module, to_numpy(module.weight)
    module = module.to_quantized(**quantization)
    packed = module.weight, module.scales, module.get("biases")
    return module, to_numpy(mx.dequantize(*packed, **quantization))


def weights_of(logits, **options):
    """The weight of every token, read off a table with a column for each."""
    return to_numpy(expected_embedding(logits, mx.eye(logits.shape[-1]), **options))


@each_float_type
def test_exact(dtype):
    logits, table = varied_logits(VOCAB).reshape(3, 4, -1), random_table(dtype=dtype)
    options = {"softcap": 30.0, "temperature": 0.8, "suppress_ids": [VOCAB - 1]}
    found = expected_embedding(logits, table, **options)
    assert found.dtype == dtype
    expected = expected_for(logits, **options).probabilities @ to_numpy(table)
    assert_values(found, expected, 5e-5 + 4 * mx.finfo(dtype).eps)


@pytest.mark.parametrize("resolution", [1, 7, 300])
@pytest.mark.parametrize("options", [{}, {"softcap": 80.0, "top_k": 900}], ids=label)
def test_the_sparse_weights_are_the_oracles(resolution, options):
    logits = varied_logits(VOCAB, names=ROWS)
    expected = sparse_weights(expected_for(logits, **options).probabilities, resolution)
    found = weights_of(logits, resolution=resolution, **options)
    # Rounding may move a point that lies on a boundary to the next token.
    moved = (abs(found - expected) > 2e-5).sum(axis=1)
    assert moved.sum() <= 2 * (resolution // 100), moved
    np.testing.assert_allclose(found.sum(axis=1), 1, atol=2e-5)


@pytest.mark.parametrize("resolution", [2, 64, 1000])
def test_heavy_tokens_keep_their_weight_and_the_tail_keeps_its_mass(resolution):
    logits = varied_logits(1100, mx.bfloat16)
    p, found = expected_for(logits).probabilities, weights_of(logits, resolution=resolution)
    heavy = p * resolution > 1.001
    np.testing.assert_allclose(found[heavy], p[heavy], atol=2e-5)
    assert ((found > 0).sum(axis=1) <= resolution + 1).all() and not found[p == 0].any()
    assert abs(np.cumsum(found - p, axis=1)).max() <= 0.5 / resolution + 2e-5


@pytest.mark.parametrize("dim", [1, 37, 1030])
@each_float_type
def test_rows_are_added_in_float32(dtype, dim):
    logits, table = varied_logits(300, names=ROWS[:3]), random_table(300, dim, dtype)
    found = expected_embedding(logits, table, resolution=40)
    assert found.dtype == dtype
    expected = weights_of(logits, resolution=40) @ to_numpy(table)
    assert_values(found, expected, 1e-5 + 3 * mx.finfo(dtype).eps)


QUANTIZATIONS = [{}, *({"bits": b, "group_size": g} for b in (4, 8) for g in (32, 64, 128))]


@pytest.mark.parametrize("quantization", QUANTIZATIONS, ids=label)
@pytest.mark.parametrize("kind", ["embedding", "linear"])
def test_layers(backend, kind, quantization):
    logits, (module, table) = varied_logits(VOCAB, names=ROWS[:2]), layer(kind, **quantization)
    p = expected_for(logits).probabilities
    assert_values(expected_embedding(logits, module), p @ table, 1e-4)
    sparse = expected_embedding(logits, module, resolution=20)
    assert backend.launches[-1] == ("sum_quantized_rows" if quantization else "sum_rows")
    assert_values(sparse, sparse_weights(p, 20) @ table, 1e-4)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_a_quantized_table_gives_the_type_of_its_scales(dtype):
    logits, (module, table) = (
        varied_logits(VOCAB, names=ROWS[:2]),
        layer("embedding", dtype, bits=8),
    )
    found = expected_embedding(logits, module, resolution=20)
    assert found.dtype == dtype
    expected = sparse_weights(expected_for(logits).probabilities, 20) @ table
    assert_values(found, expected, 6 * mx.finfo(dtype).eps)


@pytest.mark.parametrize("quantization", [{"bits": 6}, {"mode": "mxfp4"}], ids=label)
def test_other_quantizations_and_fine_resolutions_are_exact(backend, quantization):
    logits, (module, table) = (
        varied_logits(VOCAB, names=["peaked"]),
        layer("linear", **quantization),
    )
    found = expected_embedding(logits, module, resolution=20)
    assert_values(found, expected_for(logits).probabilities @ table, 0.05)
    assert_same(found, expected_embedding(logits, module))
    dense = random_table()
    assert_same(
        expected_embedding(logits, dense, resolution=2**40), expected_embedding(logits, dense)
    )
    assert set(backend.launches) == {"token_probabilities"}


@pytest.mark.only_on("native", "eager", "served", "simulated", "gpu")
def test_a_row_has_the_same_bits_in_any_batch_and_layout(backend):
    vocab, dim, copies = (VOCAB, 8, 1) if backend.eager or backend.simulated else (9000, 600, 50)
    logits, table = varied_logits(vocab), random_table(vocab, dim)
    many = expected_embedding(mx.tile(logits, (copies, 1)), table, resolution=99)
    assert_same(many[-12:], many[:12])
    assert_same(expected_embedding(logits[5], table, resolution=99), many[5])
    for view in (mx.contiguous(table.T).T, mx.pad(table, 3)[3:-3, 3:-3]):
        assert_same(expected_embedding(logits, view, resolution=99), many[:12])


@pytest.mark.parametrize("resolution", [None, 2])
def test_unusable_and_empty(resolution):
    logits = to_mlx([[1, NAN, 0], [-INF] * 3, [9, -INF, -INF]], mx.float32)
    found = expected_embedding(logits, mx.eye(3), resolution=resolution)
    assert_values(found, [[NAN] * 3, [NAN] * 3, [1, 0, 0]], 1e-6)
    assert expected_embedding(logits[:0], mx.ones((3, 5)), resolution=resolution).shape == (0, 5)


@pytest.mark.only_on("native", "eager", "gpu")
def test_the_sparse_form_allocates_nothing_large():
    logits, table = mx.tile(varied_logits(1 << 17), (4, 1)), random_table(1 << 17, 64)
    mx.eval(logits, table, expected_embedding(logits, table, resolution=1024))
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(expected_embedding(logits, table, resolution=1024))
    assert mx.get_peak_memory() - before < 0.03 * logits.nbytes


@pytest.mark.parametrize("resolution", [None, 30])
def test_gradients_where_the_picks_hold_all_the_mass(backend, resolution):
    logits, table = to_mlx([[1.0, 2, 0, *[-INF] * 37]]), random_table(40, 3)
    p, column = expected_for(logits).probabilities, to_numpy(table)[:, 1]

    def loss(logits, table):
        return expected_embedding(logits, table, resolution=resolution)[0, 1]

    with backend.traced():
        by_logit, by_row = mx.grad(loss, (0, 1))(logits, table)
    assert_values(by_logit, p * (column - p @ column), 1e-5)
    assert_values(by_row, p.T * [0, 1, 0], 1e-5)
