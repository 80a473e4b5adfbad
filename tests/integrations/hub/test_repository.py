import os
import subprocess
import sys
import threading

import huggingface_hub
import mlx.core as mx
import mlx_lm
import pytest
from huggingface_hub import constants, hf_api

from mlx_commit.evaluation.checkpoint import read_headers, read_tensors
from mlx_commit.integrations.causal import load_causal
from mlx_commit.integrations.hub import loading, repository
from mlx_commit.integrations.whisper import load_whisper
from tests.cli.running import run
from tests.integrations.mock_hub import NAME, MockHub
from tests.integrations.saved_models import save_llama


@pytest.fixture
def server(tmp_path, monkeypatch):
    folder = save_llama(tmp_path / "repository")
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    (folder / "chat_template.jinja").write_text("<9>")
    with MockHub(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        point_at(server.url, monkeypatch)
        yield server
        server.shutdown()
    start_afresh()


def point_at(url, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    start_afresh()


def start_afresh():
    """Forget what a new process would not know."""
    repository._on_hub.cache_clear()
    huggingface_hub.close_session()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    start_afresh()


def is_whole(lm):
    return lm.encode("<5>") == (9,) and 7 in lm.stop_token_ids


@pytest.mark.parametrize("as_snapshot", [False, True])
def test_what_another_tool_left_out_is_fetched_or_named(server, monkeypatch, as_snapshot):
    some = ["config.json", "model.safetensors", "tokenizer.json"]
    if as_snapshot:
        huggingface_hub.snapshot_download(NAME, allow_patterns=some)
    for file in some:
        huggingface_hub.hf_hub_download(NAME, file)
    with monkeypatch.context() as offline:
        go_offline(offline)
        with pytest.raises(ValueError, match=r"lacks tokenizer_config\.json"):
            load_causal(NAME)
    assert is_whole(load_causal(NAME))


def test_a_new_commit_replaces_the_cached_model_only_once_it_is_whole(server, monkeypatch):
    def layers_offline():
        with monkeypatch.context() as offline:
            go_offline(offline)
            layers = len(load_causal(NAME).module.layers)
            assert len(mlx_lm.load(NAME)[0].layers) == layers
        start_afresh()
        return layers

    load_causal(NAME)
    save_llama(server.folder, num_hidden_layers=1)
    start_afresh()
    assert loading.read_config(NAME)["num_hidden_layers"] == 1
    loading.tokenizer_folder(NAME)
    read_headers(NAME)
    assert layers_offline() == 2
    assert len(load_causal(NAME).module.layers) == 1
    assert layers_offline() == 1


def test_a_commit_that_appears_during_a_download_leaves_the_cache_whole(server, monkeypatch):
    loading.tokenizer_folder(NAME)
    found = repository.locate(NAME)
    found.fetch(found.weight_names())
    save_llama(server.folder, num_hidden_layers=1)
    load_causal(NAME)
    go_offline(monkeypatch)
    assert len(load_causal(NAME).module.layers) == 2


def test_behind_a_refusing_proxy_the_cache_serves(server, monkeypatch, capsys):
    load_causal(NAME)
    monkeypatch.setenv("https_proxy", server.url)
    monkeypatch.setenv("no_proxy", "localhost")
    point_at(server.url.replace("http:", "https:"), monkeypatch)
    assert is_whole(load_causal(NAME))
    assert read_headers(NAME) == read_headers(server.folder)
    message = run(capsys, "generate", "a", "--model", "owner/uncached").error()
    assert "could not be fetched" in message
    assert "403" in message


def test_a_name_that_the_hub_lacks(server, capsys):
    assert "owner/absent is not a folder" in run(capsys, "importance", "owner/absent").error()


def test_a_new_process_finds_the_model(server):
    settings = {
        "HF_ENDPOINT": server.url,
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }
    command = [sys.executable, "-m", "mlx_commit", "importance", NAME, "--measure"]
    output = subprocess.check_output(command, env=os.environ | settings, text=True)
    assert "lm_head.weight" in output


def test_a_cache_that_mlx_lm_has_filled_serves_offline(server, monkeypatch):
    weights = mx.load(str(server.folder / "model.safetensors"))
    mx.save_safetensors(str(server.folder / "model.fp16.safetensors"), weights)
    (server.folder / "spiece.model").touch()
    mlx_lm.load(NAME)
    go_offline(monkeypatch)
    assert is_whole(load_causal(NAME))
    assert len(read_headers(NAME)) == len(dict(read_tensors(NAME))) == len(weights)


def test_weights_are_fetched_last_and_one_copy_once(server):
    (server.folder / "model.fp32-00001-of-00002.safetensors").write_text("a second copy")
    (server.folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "stale"}}')
    assert read_headers(NAME) == read_headers(server.folder)
    assert server.sent == {"model.safetensors.index.json"}
    load_causal(NAME)
    assert [name for name in server.sent if name.endswith("tensors")] == ["model.safetensors"]
    server.sent.clear()
    start_afresh()
    load_causal(NAME)
    assert not server.sent


@pytest.mark.parametrize(
    ("lacks", "message"),
    [
        ("tokenizer.json", "has no tokenizer.*openai/whisper"),
        ("generation_config.json", "no generation_config.json"),
    ],
)
def test_what_whisper_lacks_is_said_before_its_weights_are_fetched(server, lacks, message):
    (server.folder / "config.json").write_text('{"model_type": "whisper"}')
    (server.folder / lacks).unlink()
    with pytest.raises(ValueError, match=message):
        load_whisper(NAME)
    assert "model.safetensors" not in server.sent
