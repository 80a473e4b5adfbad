"""The tensors of a safetensors checkpoint, read from its headers."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import mlx.core as mx
from huggingface_hub import errors

from mlx_commit.integrations import weights

FLOAT_DTYPES = {"F16": mx.float16, "BF16": mx.bfloat16, "F32": mx.float32}
_QUANTIZATION_PARTS = ("scales", "biases", "qzeros", "g_idx", "weight_scale", "weight_scale_inv")


@dataclasses.dataclass(frozen=True)
class TensorHeader:
    """A stored tensor. The bytes of a quantised one include its scales and biases."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    quantized: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def read_headers(model: str | Path) -> list[TensorHeader]:
    """The tensors of a safetensors file, a model folder or a hub model. Reads no weights."""
    if paths := _files_on_disk(model):
        files = [_local_metadata(path) for path in paths]
    else:
        files = list(_hub_metadata(str(model)).values())
    headers = {
        name: TensorHeader(
            name, info.dtype, tuple(info.shape), info.data_offsets[1] - info.data_offsets[0]
        )
        for file in files
        for name, info in file.tensors.items()
    }
    if not headers:
        raise ValueError(f"{model} holds no tensors.")
    return _fold_quantization_parts(headers)


def read_tensors(model: str | Path) -> Iterator[tuple[str, mx.array]]:
    """Every tensor, loaded one at a time. Downloads a hub model."""
    paths = _files_on_disk(model) or [
        Path(hub.hf_hub_download(str(model), file)) for file in _hub_metadata(str(model))
    ]
    for shard in paths:
        weights.check_file(shard)
        tensors = mx.load(str(shard), format="safetensors")
        assert isinstance(tensors, dict)
        while tensors:
            yield tensors.popitem()


def stored_dtype(model: str | Path) -> mx.Dtype:
    """The dtype of a checkpoint's largest float tensor."""
    headers = read_headers(model)
    refuse_quantized(headers, "quantise")
    floats = [(header.nbytes, header.dtype) for header in headers if header.dtype in FLOAT_DTYPES]
    return FLOAT_DTYPES[max(floats, default=(0, "F32"))[1]]


def refuse_quantized(headers: Sequence[TensorHeader], purpose: str) -> None:
    if packed := next((header for header in headers if header.quantized), None):
        raise ValueError(
            f"Cannot {purpose}: {packed.name} is already quantised. Use the original checkpoint."
        )


def _files_on_disk(model: str | Path) -> list[Path]:
    """A checkpoint's files, or none for a hub model that is not all in the cache."""
    if model == "":
        raise ValueError("The model's name is empty. Give a hub name, a folder or a file.")
    path = Path(model).expanduser()
    if path.is_dir():
        try:
            return weights.weight_files(path)
        except (ValueError, FileNotFoundError) as error:
            raise type(error)(f"Cannot read {path}: {error}.") from None
    if path.exists():
        return [path]
    with contextlib.suppress(OSError, ValueError):
        cached = hub.snapshot_download(
            str(model),
            allow_patterns=weights.PATTERNS,
            ignore_patterns=weights.IGNORED,
            local_files_only=True,
        )
        return weights.weight_files(Path(cached))
    return []


def _local_metadata(path: Path) -> Any:
    weights.check_file(path)
    try:
        return hub.parse_local_safetensors_file_metadata(path)
    except (errors.SafetensorsParsingError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a valid safetensors file: {error}") from None


def _hub_metadata(name: str) -> dict[str, Any]:
    """The header of each of a hub model's files, by its name."""
    try:
        with contextlib.suppress(errors.RemoteEntryNotFoundError, errors.NotASafetensorsRepoError):
            return hub.get_safetensors_metadata(name).files_metadata
        # The shard index is stale, or there is none.
        files = weights.choose_files(hub.list_repo_files(name), index=None)
        return {file: hub.parse_safetensors_file_metadata(name, file) for file in files}
    except errors.HFValidationError:
        raise ValueError(f"{name} is not a file or folder, nor a name like owner/model.") from None
    except Exception as error:  # The client's errors share no base class.
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"{name} is not a file or folder, and its safetensors cannot be had from the hub. "
            f"Check the name, your connection and your login. ({cause})"
        ) from None


def _fold_quantization_parts(headers: dict[str, TensorHeader]) -> list[TensorHeader]:
    for name in list(headers):
        module, _, part = name.rpartition(".")
        owner = headers.get(f"{module}.weight") or headers.get(f"{module}.qweight")
        if part in _QUANTIZATION_PARTS and owner and owner.dtype not in FLOAT_DTYPES:
            nbytes = owner.nbytes + headers.pop(name).nbytes
            headers[owner.name] = dataclasses.replace(owner, nbytes=nbytes, quantized=True)
    return sorted(headers.values(), key=lambda header: header.name)
