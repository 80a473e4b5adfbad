import json
import shutil

import huggingface_hub
import mlx.core as mx
import pytest
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from huggingface_hub.utils import filter_repo_objects

from mlx_commit.evaluation.checkpoint import read_headers, read_tensors
from mlx_commit.integrations import hub
from mlx_commit.integrations.causal import load_causal
from mlx_commit.integrations.families import load_language_model
from mlx_commit.integrations.masked import load_masked
from mlx_commit.integrations.request import Request
from mlx_commit.integrations.whisper import load_whisper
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
    assert hub.model_kind({"model_type": model_type, "architectures": [architecture]}) == kind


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
        hub.read_config("./no/such/folder")


def test_a_name_that_the_hub_lacks(monkeypatch):
    def refuse(*arguments):
        raise OSError("404 Client Error.\n\nRepository Not Found")

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    with pytest.raises(ValueError, match=r"^owner/absent is not a folder and is not available"):
        hub.read_config("owner/absent")


def test_a_cached_model_is_not_fetched_again(tmp_path, monkeypatch):
    config, online = tmp_path / "config.json", []
    config.write_text(json.dumps({"model_type": "llama"}))

    def snapshot(name, local_files_only=False, **patterns):
        if not local_files_only:
            online.append(name)
            save_llama(tmp_path)
        return tmp_path

    monkeypatch.setattr(hub, "_download_config", lambda name: config)
    monkeypatch.setattr(hub, "snapshot_download", snapshot)
    assert hub.model_folder("owner/tiny") == hub.model_folder("owner/tiny") == tmp_path
    assert online == ["owner/tiny"]


def file_names(folder):
    return [path.name for path in folder.iterdir()]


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


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """The files that get downloaded from a hub whose only model is `tmp_path / "repo"`."""
    repo, cache, names = tmp_path / "repo", tmp_path / "cache", set()
    cache.mkdir()

    def snapshot(name, local_files_only=False, **patterns):
        if not local_files_only:
            for file in set(filter_repo_objects(file_names(repo), **patterns)) - names:
                names.add(file)
                shutil.copy(repo / file, cache)
        return cache

    monkeypatch.setattr(hub, "_download_config", lambda name: repo / "config.json")
    monkeypatch.setattr(hub, "snapshot_download", snapshot)
    return names


def test_only_one_copy_of_the_weights_is_downloaded(tmp_path, fetched):
    for name in ("model.fp32-00001-of-00002.safetensors", "model.fp16.safetensors", "custom.py"):
        (save_llama(tmp_path / "repo") / name).touch()
    hub.model_folder("owner/tiny")
    assert {name for name in fetched if not name.endswith(".json")} == {"model.safetensors"}


@pytest.mark.parametrize(
    ("files", "message"),
    [((), "has no tokenizer.*openai/whisper"), (("tokenizer.json",), "no generation_config.json")],
)
def test_what_whisper_lacks_is_said_before_its_weights_are_fetched(
    tmp_path, fetched, files, message
):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/config.json").write_text('{"model_type": "whisper"}')
    for name in ("weights.safetensors", *files):
        (tmp_path / "repo" / name).touch()
    with pytest.raises(ValueError, match=message):
        load_whisper("owner/whisper")
    assert "weights.safetensors" not in fetched


@pytest.mark.parametrize("uncached", ["original/tokenizer.model", "spiece.model"])
def test_a_cache_that_mlx_lm_has_warmed_serves_offline(tmp_path, monkeypatch, uncached):
    repo, commit = tmp_path / "models--owner--sharded", "0" * 40
    for name in ("refs", "snapshots"):
        (repo / name).mkdir(parents=True)
    (repo / "refs/main").write_text(commit)
    folder = save_llama(repo / "snapshots" / commit)
    tensors = list(mx.load(str(folder / "model.safetensors")).items())
    for n in (1, 2):
        shard = folder / f"model-0000{n}-of-00002.safetensors"
        mx.save_safetensors(str(shard), dict(tensors[n - 1 :: 2]))
    (folder / "model.safetensors").unlink()
    listing = dict.fromkeys([*file_names(folder), uncached], TreeCacheEntry(1, commit))
    write_tree_cache(str(repo), commit, listing)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub._download_config.cache_clear()

    assert load_causal("owner/sharded").encode("<5>") == (5,)
    assert (
        len(read_headers("owner/sharded"))
        == len(dict(read_tensors("owner/sharded")))
        == len(tensors)
    )
