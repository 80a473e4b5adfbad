"""Find a model by hub name or folder, and tell what kind it is before fetching its weights."""

import contextlib
import functools
import gc
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import mlx.core as mx
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

Kind = Literal["masked", "causal", "diffusion", "speech"]

_FILES = [
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "weights.safetensors",
    "*token*.json",
    "*.jinja",
    "*.model",
    "*.tiktoken",
    "merges.txt",
    "vocab.*",
]
_BLOCK_DIFFUSION = ("llada2_moe", "nemotron_labs_diffusion")
_USES: dict[Kind, str] = {
    "masked": "a masked language model (see `mlx-commit fill`)",
    "causal": "a causal language model (see `mlx-commit generate`)",
    "diffusion": "a diffusion language model (see `mlx-commit generate`)",
    "speech": "a speech model (see `mlx-commit transcribe`)",
}


def read_config(name: str | Path) -> dict[str, Any]:
    """A model's `config.json`, and no other download."""
    if name == "":  # as an unset shell variable gives; Path would read it as the current folder
        raise ValueError("the model's name is empty; give a hub name or a folder")
    folder = Path(name).expanduser()
    path = folder / "config.json" if folder.exists() else _download_config(str(name))
    if not path.is_file():
        raise ValueError(f"{name} is not a model folder: it has no config.json")
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict) or "model_type" not in config:
        raise ValueError(f"{path} does not name a model_type")
    return config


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
            f"{name} has a loop of its own in mlx-vlm; see mlx_commit.patch() for that"
        )
    architecture = (config.get("architectures") or [config["model_type"]])[0]
    found = _USES[kind] if kind else f"a {architecture}, which is not supported"
    raise ValueError(f"{name} is {found}; this needs a {' or '.join(kinds)} model")


def model_folder(name: str | Path) -> Path:
    """The folder with a model's config, tokenizer and safetensors, downloaded if need be."""
    folder = Path(name).expanduser()
    read_config(name)
    if not folder.exists():
        folder = _download(str(name))
    if not any(folder.glob("*.safetensors")):
        raise ValueError(f"{name} has no weights in the safetensors format")
    return folder


@contextlib.contextmanager
def loading(name: str | Path) -> Iterator[None]:
    """Name the model in whatever a host library raises for a damaged or unfamiliar checkpoint."""
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(": ")
        raise ValueError(f"cannot load {name}: {type(error).__name__}: {cause}") from error


def read_weights(folder: Path) -> dict[str, mx.array]:
    """Every tensor in a folder's safetensors files, not yet read from disk."""
    weights: dict[str, mx.array] = {}
    for path in sorted(folder.glob("*.safetensors")):
        tensors: Any = mx.load(str(path))
        weights |= tensors
    return weights


def on_cpu() -> bool:
    """Whether models should run in float32: MLX's CPU has no fast half-precision matmul."""
    return bool(mx.default_device().type == mx.cpu)


def prepare_weights(module: Any) -> Any:
    """Read a module's weights from disk, in the dtype that suits the device."""
    if on_cpu():
        module.set_dtype(mx.float32)
    mx.eval(module.parameters())
    return module


def _download(name: str) -> Path:
    # The hub draws a progress bar even with nothing to fetch, so look in its cache first.
    with contextlib.suppress(OSError):
        folder = Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=True))
        if any(folder.glob("*.safetensors")) and any(folder.glob("tokenizer*")):
            return folder
    folder = Path(snapshot_download(name, allow_patterns=_FILES))
    # Its bars close only once collected, and until then our output would land on top of them.
    gc.collect()
    return folder


@functools.cache
def _download_config(name: str) -> Path:
    try:
        return Path(hf_hub_download(name, "config.json"))
    except HFValidationError as error:
        raise ValueError(f"{name} is neither a folder nor a hub name like owner/model") from error
    except OSError as error:
        problem = (
            "could not be fetched from"
            if isinstance(error, LocalEntryNotFoundError)
            else "is not available on"
        )
        raise ValueError(
            f"{name} is not a folder and {problem} the Hugging Face Hub; "
            "check the name, your connection and, for a gated model, your login"
        ) from error
