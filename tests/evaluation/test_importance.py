import mlx.core as mx
import pytest

from mlx_commit.evaluation.importance import (
    TYPE_SCORES,
    position_score,
    rank_tensors,
    reconstruction_quality,
    sensitivity_score,
)
from tests.evaluation.checkpoints import write_tensors


@pytest.mark.parametrize(
    "expected",
    [
        [1],
        [1, 1],
        [1, 0.5, 1],
        [1, 0.5, 0.5, 1],
        [1, 0.6, 0.55, 0.5, 0.55, 0.6, 1],
        [1, 0.9, 0.6, 0.5, 0.5, 0.6, 0.9, 1],
        [1, 14 / 15, 13 / 15, 0.6, 0.55, 0.5, 0.5, 0.55, 0.6, 13 / 15, 14 / 15, 1],
    ],
)
def test_position(expected):
    layers = len(expected)
    assert [position_score(i, layers) for i in range(layers)] == pytest.approx(expected)


def test_at_most_three_layers_are_an_edge():
    scores = [position_score(i, 80) for i in (2, 3, 39, 40, 76, 77)]
    assert scores == pytest.approx([13 / 15, 0.6, 0.5, 0.5, 0.6, 13 / 15])


def test_type_order():
    t = TYPE_SCORES
    assert 1 == t["embedding"] == t["head"] > t["attention"] > t["norm"] > t["mlp"] >= 0.5
    assert min(t.values()) == 0.5


@pytest.mark.parametrize(
    ("q25", "q50", "expected"),
    [(0.9, 1, 0.8), (0.6, 0.8, 0.5), (0.3, 1, 0), (1, 0.5, 1), (0, 0, 0), (0.007, 0.001, 0.4)],
)
def test_sensitivity(q25, q50, expected):
    assert sensitivity_score(q25, q50) == pytest.approx(expected)


def test_scores(tmp_path):
    shapes = {
        "embed_tokens.weight": (100, 10),
        "lm_head.weight": (50, 10),
        "layers.0.attn.q.weight": (10, 10),
        "layers.1.mlp.up.weight": (40, 10),
        "layers.2.norm.weight": (10,),
    }
    ranking = rank_tensors(write_tensors(tmp_path / "model.safetensors", shapes))
    assert [(entry.tensor.name, entry.score) for entry in ranking] == [
        ("lm_head.weight", pytest.approx(0.3 + 0.25 + 0.2 + 0.075 + 0.05)),
        ("layers.0.attn.q.weight", pytest.approx(0.255 + 0.25 + 0.16 + 0.075 + 0.09)),
        ("embed_tokens.weight", pytest.approx(0.3 + 0.25 + 0.2 + 0.075 + 0)),
        ("layers.2.norm.weight", pytest.approx(0.21 + 0.25 + 0.16 + 0.075 + 0.099)),
        ("layers.1.mlp.up.weight", pytest.approx(0.165 + 0.125 + 0.16 + 0.075 + 0.06)),
    ]


def test_a_model_with_no_layers_and_an_empty_tensor(tmp_path):
    file = tmp_path / "model.safetensors"
    header = b'{"table":{"dtype":"F16","shape":[0],"data_offsets":[0,0]}}'
    file.write_bytes(len(header).to_bytes(8, "little") + header)
    (entry,) = rank_tensors(file, measure=True)
    assert entry.score == pytest.approx(0.15 + 0.25 + 0.16 + 0.075 + 0.1)


def test_encoder_and_decoder_have_their_own_ends(tmp_path):
    shapes = {f"encoder.layers.{i}.fc1.weight": (2,) for i in range(7)}
    shapes |= {f"decoder.layers.{i}.fc1.weight": (2,) for i in range(3)}
    ranking = rank_tensors(write_tensors(tmp_path / "model.safetensors", shapes))
    positions = {entry.tensor.name: entry.position for entry in ranking}
    assert positions["decoder.layers.2.fc1.weight"] == 1
    assert positions["encoder.layers.2.fc1.weight"] == pytest.approx(0.55)


def test_weights_are_read_only_to_measure(tmp_path, monkeypatch):
    file = write_tensors(tmp_path / "model.safetensors", {"a": (4, 64)})
    monkeypatch.setattr(mx, "load", None)
    assert rank_tensors(file)[0].sensitivity == 0.5


def test_reconstruction_quality():
    # Rounding uniform values to steps of 1/15 leaves an RMS error of step / sqrt(12).
    uniform = mx.random.uniform(shape=(512, 64), key=mx.random.key(0))
    assert 1 - reconstruction_quality(uniform, 4) == pytest.approx(1 / 30, rel=0.1)
    assert reconstruction_quality(mx.zeros((3, 5)), 4) == 1
    assert reconstruction_quality(mx.array([1.0, float("inf")]), 4) == 0


def test_measured_sensitivity(tmp_path):
    file = tmp_path / "model.safetensors"
    tensors = {
        "exact": mx.tile(mx.arange(16.0), (2, 4)),
        "normal": mx.random.normal((64, 64), key=mx.random.key(0)),
        "ids": mx.arange(64),
    }
    mx.save_safetensors(str(file), tensors)
    measured = {e.tensor.name: e.sensitivity for e in rank_tensors(file, measure=True)}
    # 64 normal values span about 4.7 sigma, so 4 bits leave an error of 4.7 / 15 / sqrt(12).
    assert measured == pytest.approx({"exact": 1, "normal": 0.83, "ids": 0.5}, abs=0.015)
