import json

import huggingface_hub
import mlx.core as mx
import pytest

from mlx_commit.evaluation.checkpoint import TensorHeader, read_headers, read_tensors
from tests.evaluation.checkpoints import write_tensors


def test_a_file_and_its_folder(tmp_path):
    file = write_tensors(tmp_path / "model.safetensors", {"b": (3, 5), "a": ()})
    expected = [TensorHeader("a", "F16", (), 2), TensorHeader("b", "F16", (3, 5), 30)]
    assert read_headers(file) == read_headers(tmp_path) == expected


def test_shards(tmp_path):
    write_tensors(tmp_path / "one.safetensors", {"a": (4,)})
    write_tensors(tmp_path / "two.safetensors", {"b": (8,)}, mx.float32)
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert [(h.name, h.nbytes) for h in read_headers(tmp_path)] == [("a", 8), ("b", 32)]
    assert {name: array.size for name, array in read_tensors(tmp_path)} == {"a": 4, "b": 8}
    (tmp_path / "two.safetensors").unlink()
    with pytest.raises(OSError, match=r"two\.safetensors"):
        read_headers(tmp_path)


def test_scales_and_biases_count_with_their_weight(tmp_path):
    weight, scales, biases = mx.quantize(mx.ones((4, 64), mx.float16), 64, 4)
    file = tmp_path / "model.safetensors"
    mx.save_safetensors(str(file), {"x.weight": weight, "x.scales": scales, "x.biases": biases})
    assert read_headers(file) == [TensorHeader("x.weight", "U32", (4, 8), 128 + 8 + 8, True)]


def with_header(header):
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "not a valid safetensors"),
        (lambda data: b"version https://git-lfs\noid sha256:0\n", "not a valid safetensors"),
        (lambda data: with_header([1]), "not a valid safetensors"),
        (lambda data: with_header({"a": {"dtype": "F16"}}), "not a valid safetensors"),
        (lambda data: with_header({}), "no tensors"),
    ],
)
def test_a_damaged_file(tmp_path, damage, message):
    file = write_tensors(tmp_path / "model.safetensors", {"a": (4, 4)})
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=message):
        read_headers(file)


def test_missing_checkpoints(tmp_path):
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        read_headers(tmp_path)
    with pytest.raises(ValueError, match="is not a file or folder"):
        read_headers(tmp_path / "absent")


def test_a_hub_model_is_not_downloaded(tmp_path, monkeypatch):
    write_tensors(tmp_path / "model.safetensors", {"a": (4,)})
    metadata = huggingface_hub.get_local_safetensors_metadata(tmp_path)
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", {"org/name": metadata}.get)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert read_headers("org/name") == read_headers(tmp_path)
