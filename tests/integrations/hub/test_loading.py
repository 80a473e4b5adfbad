import json
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_commit.decoding import Sampling, Stopping, decode_blocks, decode_canvas, decode_masks
from mlx_commit.evaluation.checkpoint import read_headers
from mlx_commit.integrations.causal import load_causal
from mlx_commit.integrations.families import load_language_model
from mlx_commit.integrations.hub import loading
from mlx_commit.integrations.masked import load_masked
from mlx_commit.integrations.request import Request
from tests.cli.running import run
from tests.integrations.saved_models import save_bert, save_diffusion_gemma, save_llama


@pytest.mark.parametrize(
    ("model_type", "architecture", "kind"),
    [
        ("llama", "LlamaForCausalLM", "causal"),
        ("gpt2", "GPT2LMHeadModel", "causal"),
        ("bert", "BertForMaskedLM", "masked"),
        ("bert", "BertForSequenceClassification", None),
        ("t5", "T5ForConditionalGeneration", None),
        ("llada2_moe", "LLaDA2MoeForCausalLM", None),
        ("nemotron_labs_diffusion", "NemotronForCausalLM", None),
        ("whisper", "WhisperForConditionalGeneration", "speech"),
        ("diffusion_gemma", "DiffusionGemmaForBlockDiffusion", "diffusion"),
    ],
)
def test_kinds(model_type, architecture, kind):
    assert loading.model_kind({"model_type": model_type, "architectures": [architecture]}) == kind


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "no config.json"),
        ("{", "not valid JSON"),
        ("[]", "does not name a model_type"),
        ('{"model_type": "llama"}', "is a causal language model"),
        ('{"model_type": "llada2_moe"}', r"mlx_commit\.patch"),
        ('{"model_type": "albert", "architectures": ["AlbertForMaskedLM"]}', "type albert"),
        ('{"model_type": "bert", "architectures": ["BertForMaskedLM"]}', "no tokenizer"),
    ],
)
def test_a_folder_that_will_not_do_is_explained(tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(ValueError, match=message):
        load_masked(tmp_path)


def test_damaged_weights_name_the_model(tmp_path):
    (save_llama(tmp_path) / "model.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(ValueError, match=f"cannot load {tmp_path}"):
        load_causal(tmp_path)


def test_a_path_that_is_not_there():
    with pytest.raises(ValueError, match="neither a folder nor a hub name"):
        loading.read_config("./no/such/folder")


COMMANDS = [(save_llama, "generate"), (save_diffusion_gemma, "generate"), (save_bert, "fill")]


@pytest.mark.parametrize(("save", "command"), COMMANDS)
def test_a_missing_tokenizer_or_a_cut_file_is_named(tmp_path, capsys, save, command):
    arguments = (command, "a [MASK]", "--model", save(tmp_path))
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    assert "model.safetensors is truncated" in run(capsys, *arguments).error()
    (tmp_path / "tokenizer.json").unlink()
    assert "has no tokenizer" in run(capsys, *arguments).error()


@pytest.mark.parametrize(("save", "command"), COMMANDS)
def test_macos_side_files_and_a_stale_index_change_nothing(tmp_path, capsys, save, command):
    arguments = (command, "a [MASK]", "--model", save(tmp_path), "--json")
    arguments += ("-m", 2) if command == "generate" else ()
    expected = run(capsys, *arguments).json()["text"]
    for path in list(tmp_path.iterdir()):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7" * 9)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "a.safetensors"}}')
    assert run(capsys, *arguments).json()["text"] == expected


@pytest.mark.parametrize(
    ("save", "mode"),
    [
        (save_llama, "draft"),
        (save_llama, "canvas"),
        (save_diffusion_gemma, "blocks"),
        (save_diffusion_gemma, "canvas"),
        (save_bert, "canvas"),
    ],
)
def test_every_family_honours_suppress_tokens(tmp_path, save, mode):
    def tokens():
        decoding = (
            load_language_model(tmp_path).start(Request("<5> a", mode, max_tokens=4)).decoding
        )
        return decoding.finish().result.token_ids

    save(tmp_path)
    banned = tokens()
    settings = {"suppress_tokens": [*banned, 10**6]}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    assert set(tokens()).isdisjoint(banned)


def logits_of(folder):
    return load_causal(folder).model()((5, 6), 1)


def index(folder, *files):
    names = {f"tensor{number}": file for number, file in enumerate(files)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


def save_other_weights(folder, name):
    weights = mx.load(str(folder / "model.safetensors"))
    mx.save_safetensors(str(folder / name), {key: -value for key, value in weights.items()})


@pytest.mark.parametrize("has_index", [False, True])
def test_weights_beside_the_checkpoint_are_not_run(tmp_path, monkeypatch, has_index):
    expected = logits_of(save_llama(tmp_path))
    for name in ("model.fp16.safetensors", "model-00002-of-00003.safetensors"):
        save_other_weights(tmp_path, name)
    if has_index:
        index(tmp_path, "model.safetensors")
    read, load = [], mx.load
    monkeypatch.setattr(mx, "load", lambda path: read.append(Path(path).name) or load(path))
    assert mx.array_equal(logits_of(tmp_path), expected)
    assert read == ["model.safetensors"]


def test_two_whole_sets_with_no_index_are_refused_by_name(tmp_path):
    save_other_weights(save_llama(tmp_path), "model-old.safetensors")
    with pytest.raises(ValueError, match=r"model-old\.safetensors and model\.safetensors both"):
        load_causal(tmp_path)


@pytest.mark.parametrize("extra", ["mtp.safetensors", "vision/model.safetensors"])
def test_an_index_may_name_more_than_the_model(tmp_path, extra):
    expected = logits_of(save_llama(tmp_path))
    index(tmp_path, "model.safetensors", extra)
    assert mx.array_equal(logits_of(tmp_path), expected)
    (tmp_path / "vision").mkdir()
    mx.save_safetensors(str(tmp_path / extra), {"extra": mx.ones(2)})
    assert mx.array_equal(logits_of(tmp_path), expected)
    assert "extra" in {header.name for header in read_headers(tmp_path)}


@pytest.mark.parametrize("save", [save_bert, save_diffusion_gemma])
def test_a_bare_model_honours_suppress_tokens(tmp_path, save):
    save(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": [7]}))
    lm, stopping = load_language_model(tmp_path), Stopping(2)
    sampling = Sampling(logit_bias={7: 1000, 8: 500})
    if save is save_bert:
        decodings = [
            decode_masks(lm.model(), (5, *[lm.mask_id] * 2), lm.mask_id, sampling=sampling)
        ]
    else:
        decodings = [
            decode_canvas(lm.model(), [(5,)], lm.canvas(), stopping, sampling=sampling),
            decode_blocks(lm.block_model(), [(5,)], lm.blocks(), stopping, sampling=sampling),
        ]
    assert {tuple(each.finish().result.token_ids) for each in decodings} == {(8, 8)}
