import json

import pytest

from mlx_commit.integrations import hub
from mlx_commit.integrations.causal import load_causal
from mlx_commit.integrations.masked import load_masked
from tests.integrations.saved_models import save_llama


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
