"""Find a model by hub name or folder, and tell what kind it is before fetching its weights."""

import contextlib
import functools
import json
import logging
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import mlx.core as mx

from mlx_commit.integrations.hub import weights
from mlx_commit.integrations.hub.repository import locate
from mlx_commit.integrations.text import end_ids

Kind = Literal["masked", "causal", "diffusion", "speech"]

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model", "*.tiktoken")
_MAX_CAUSE_LENGTH = 400
_BLOCK_DIFFUSION = ("llada2_moe", "nemotron_labs_diffusion")
_USES: dict[Kind, str] = {
    "masked": "a masked language model (see `mlx-commit fill`)",
    "causal": "a causal language model (see `mlx-commit generate`)",
    "diffusion": "a diffusion language model (see `mlx-commit generate`)",
    "speech": "a speech model (see `mlx-commit transcribe`)",
}


def read_config(name: str | Path) -> dict[str, Any]:
    """A model's `config.json`, and no other download."""
    path = locate(name).fetch(["config.json"]) / "config.json"
    if not path.is_file():
        raise ValueError(f"{name} is not a model folder: it has no config.json")
    config = read_settings(path)
    if "model_type" not in config:
        raise ValueError(f"{path} does not name a model_type")
    return config


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in one of a model's JSON files, or none if it lacks that file."""
    try:
        settings = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    return settings if isinstance(settings, dict) else {}


def model_kind(config: dict[str, Any]) -> Kind | None:
    architectures = " ".join(config.get("architectures") or ())
    if config["model_type"] == "whisper":
        return "speech"
    if config["model_type"] == "diffusion_gemma":
        return "diffusion"
    if "ForMaskedLM" in architectures:
        return "masked"
    if config["model_type"] in _BLOCK_DIFFUSION:
        return None
    if not architectures or "ForCausalLM" in architectures or "LMHeadModel" in architectures:
        return "causal"
    return "causal" if "text_config" in config and "Generation" in architectures else None


def require_kind(name: str | Path, *kinds: Kind) -> tuple[Kind, dict[str, Any]]:
    """A model's kind and config, or an error that says what the model is instead."""
    config = read_config(name)
    kind = model_kind(config)
    if kind is not None and kind in kinds:
        return kind, config
    if config["model_type"] in _BLOCK_DIFFUSION:
        raise ValueError(
            f"{name} has a loop of its own in mlx-vlm; to run that on our kernels, use "
            f"`mlx-commit run mlx_vlm.generate --model {shlex.quote(str(name))} --prompt ...`, "
            "or mlx_commit.patch() in Python"
        )
    architecture = (config.get("architectures") or [config["model_type"]])[0]
    found = _USES[kind] if kind else f"a {architecture}, which is not supported"
    raise ValueError(f"{name} is {found}; this needs a {' or '.join(kinds)} model")


def tokenizer_folder(name: str | Path, *, trust_remote_code: bool = False) -> Path:
    """The folder with a model's configs and tokenizer. Its weights are not downloaded."""
    config = read_config(name)
    folder = locate(name).with_small_files()
    if not _has_tokenizer(folder):
        example = " (such as openai/whisper-tiny)" if model_kind(config) == "speech" else ""
        raise ValueError(
            f"{name} has no tokenizer: tokenizer.json is missing. Use the model that it was made "
            f"from{example}, or put that model's tokenizer files and generation_config.json in a "
            "folder with these weights"
        )
    if not trust_remote_code and (config.get("model_file") or _needs_tokenizer_code(folder)):
        raise ValueError(
            f"{name} needs Python code of its own; "
            "read it, and if you trust it set trust_remote_code"
        )
    return folder


def model_folder(name: str | Path, *, trust_remote_code: bool = False) -> Path:
    """The folder with a model's config, tokenizer and safetensors, downloaded if need be."""
    tokenizer_folder(name, trust_remote_code=trust_remote_code)
    with loading(name):
        repository = locate(name)
        repository.weight_files()
    return repository.folder


def load_tokenizer(name: str | Path, *, trust_remote_code: bool = False) -> Any:
    """A model's tokenizer, as transformers loads it."""
    from transformers import AutoTokenizer

    folder = tokenizer_folder(name, trust_remote_code=trust_remote_code)
    with loading(name):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def with_generation_settings(
    config: dict[str, Any], folder: Path, tokenizer: Any
) -> dict[str, Any]:
    """`config` with `suppress_tokens`, and the end ids of all files, where a host lets one win."""
    found = end_ids(config)
    for file in ("config.json", "generation_config.json"):
        found |= end_ids(read_settings(folder / file))
    for file in ("tokenizer_config.json", "special_tokens_map.json"):
        token = read_settings(folder / file).get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        token_id = tokenizer.convert_tokens_to_ids(token) if isinstance(token, str) else None
        if token_id not in (None, tokenizer.unk_token_id):
            found.add(token_id)
    suppressed = read_settings(folder / "generation_config.json").get("suppress_tokens")
    if suppressed is not None:
        config = config | {"suppress_tokens": suppressed}
    return config | {"eos_token_id": sorted(found)}


@contextlib.contextmanager
def loading(name: str | Path) -> Iterator[None]:
    """Name the model in whatever a host library raises for a damaged or unfamiliar checkpoint."""
    try:
        yield
    except Exception as error:
        cause = textwrap.shorten(str(error), _MAX_CAUSE_LENGTH)
        if type(error) not in (ValueError, FileNotFoundError):
            cause = f"{type(error).__name__}: {cause}"
        raise ValueError(f"cannot load {name}: {cause}") from error


def read_weights(folder: Path) -> dict[str, mx.array]:
    """Every tensor in a folder's checkpoint, not yet read from disk."""
    tensors: dict[str, mx.array] = {}
    for path in weights.weight_files(folder):
        shard: Any = mx.load(str(path))
        tensors |= shard
    return tensors


def on_cpu() -> bool:
    """Whether models should run in float32: MLX's CPU has no fast half-precision matmul."""
    return bool(mx.default_device().type == mx.cpu)


def prepare_weights(module: Any) -> Any:
    """Read a module's weights from disk, in the dtype that suits the device."""
    if on_cpu():
        module.set_dtype(mx.float32)
    mx.eval(module.parameters())
    return module


def _has_tokenizer(folder: Path) -> bool:
    files = (path for pattern in _VOCABULARIES for path in folder.glob(pattern))
    return any(not path.name.startswith(".") for path in files) or _names_tokenizer_code(folder)


def _names_tokenizer_code(folder: Path) -> bool:
    classes = read_settings(folder / "tokenizer_config.json").get("auto_map") or {}
    return isinstance(classes, list) or "AutoTokenizer" in classes


def _needs_tokenizer_code(folder: Path) -> bool:
    """Whether the model brings a tokenizer class for which transformers has no stand-in."""
    if not _names_tokenizer_code(folder):
        return False
    import transformers

    stand_in = read_settings(folder / "tokenizer_config.json").get("tokenizer_class")
    if not hasattr(transformers, str(stand_in)):
        return True
    _note_stand_in(folder, str(stand_in))
    return False


@functools.cache
def _note_stand_in(folder: Path, stand_in: str) -> None:
    """Cached, so that it is said once for each folder."""
    logging.getLogger(__name__).warning(
        "using transformers' %s; trust_remote_code would run the model's own tokenizer",
        stand_in,
    )
