import json
import random

import mlx.core as mx
import pytest

from mlx_commit.evaluation.checkpoint import TensorHeader, read_headers, read_tensors
from tests.cli.running import run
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
    with pytest.raises(ValueError, match="neither a folder nor a hub name"):
        read_headers(tmp_path / "absent")


BNB = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", "quant_state.bitsandbytes__nf4")


@pytest.mark.parametrize(
    ("weight", "dtype", "parts"),
    [
        ("x.weight", mx.uint8, [f"x.weight.{part}" for part in BNB]),
        ("x.weight", mx.bfloat16, [f"x.weight.{part}" for part in BNB]),
        ("x.weight", mx.int8, ["x.SCB", "x.weight_format"]),
        ("x.weight_packed", mx.int32, ["x.weight_scale", "x.weight_shape", "x.weight_zero_point"]),
        ("x.weight_packed", mx.uint8, ["x.weight_global_scale", "x.input_global_scale"]),
        ("x.gate_up_proj_blocks", mx.uint8, ["x.gate_up_proj_scales"]),
        ("x.mlp1_weight.blocks", mx.uint8, ["x.mlp1_weight.scales"]),
        ("x.qweight", mx.int32, ["x.qzeros", "x.scales", "x.g_idx"]),
        ("x.weight", mx.int8, []),
    ],
)
def test_other_libraries_quantised_weights_are_known(tmp_path, weight, dtype, parts):
    packed, file = mx.ones((2, 64), dtype), tmp_path / "model.safetensors"
    tensors = {weight: packed, "y.weight": mx.ones((2, 64))} | dict.fromkeys(parts, mx.ones(1))
    mx.save_safetensors(str(file), tensors)
    assert [(h.name, h.nbytes, h.quantized) for h in read_headers(file)] == [
        (weight, packed.nbytes + 4 * len(parts), True),
        ("y.weight", 512, False),
    ]


def test_a_stale_index_and_stray_files_are_passed_over(tmp_path):
    write_tensors(tmp_path / "model-00001-of-00002.safetensors", {"a": (4,)})
    write_tensors(tmp_path / "model-00002-of-00002.safetensors", {"b": (4,)})
    write_tensors(tmp_path / "model.fp32-00001-of-00001.safetensors", {"a": (4,)}, mx.float32)
    (tmp_path / "._model-00001-of-00002.safetensors").write_bytes(b"\0\5\26\7")
    index = {"weight_map": {"a": "model-00001-of-00009.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert [(h.name, h.nbytes) for h in read_headers(tmp_path)] == [("a", 8), ("b", 8)]
    (tmp_path / "model-00001-of-00002.safetensors").unlink()
    with pytest.raises(OSError, match=r"shard model-00001-of-00002\.safetensors is missing"):
        read_headers(tmp_path)


def damaged(data, source):
    """`data` cut short, with a byte of its header changed, or with one bad field."""
    end = 8 + int.from_bytes(data[:8], "little")
    place, kind = source.randrange(end), source.randrange(3)
    if kind == 0:
        return data[: source.randrange(len(data))]
    if kind == 1:
        return data[:place] + source.randbytes(1) + data[place + 1 :]
    header = json.loads(data[8:end])
    values = [None, -1, 2**70, "F99", "x", [], [-4], [1.5], ["4"], [8, 0], [0, 2**62], {}, [[4]]]
    header["a.weight"][source.choice(["dtype", "shape", "data_offsets"])] = source.choice(values)
    return with_header(header) + data[end:]


def test_any_damage_to_a_header_is_one_line_or_harmless(tmp_path, capsys):
    file = write_tensors(tmp_path / "model.safetensors", {"a.weight": (2, 64), "b": (4,)})
    data, source, refused = file.read_bytes(), random.Random(0), 0
    for _ in range(300):
        file.write_bytes(damaged(data, source))
        outcome = run(capsys, "importance", file, "--measure", "--budget", "1MB", "--json")
        if outcome.status:
            assert "model.safetensors" in outcome.error()
            refused += 1
        else:  # only a name has changed
            assert sorted(tensor["shape"] for tensor in outcome.json()["tensors"]) == [[2, 64], [4]]
    assert refused > 270
