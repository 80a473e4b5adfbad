"""The tensors of a safetensors checkpoint, read from its headers."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import mlx.core as mx
from huggingface_hub import errors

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
    path = Path(model).expanduser()
    metadata = _local_metadata(path) if path.exists() else _hub_metadata(str(model))
    headers = {
        name: TensorHeader(
            name, info.dtype, tuple(info.shape), info.data_offsets[1] - info.data_offsets[0]
        )
        for file in metadata.files_metadata.values()
        for name, info in file.tensors.items()
    }
    if not headers:
        raise ValueError(f"{model} holds no tensors.")
    return _fold_quantization_parts(headers)


def read_tensors(model: str | Path) -> Iterator[tuple[str, mx.array]]:
    """Every tensor, loaded one at a time. Downloads a hub model."""
    path = Path(model).expanduser()
    if not path.exists():
        files = _hub_metadata(str(model)).files_metadata
        paths = [Path(hub.hf_hub_download(str(model), file)) for file in files]
    else:
        paths = [_shard_path(path, file) for file in _local_metadata(path).files_metadata]
    for shard in paths:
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


def _shard_path(model: Path, file: str) -> Path:
    return model / file if model.is_dir() else model


def _local_metadata(path: Path) -> Any:
    try:
        metadata = hub.get_local_safetensors_metadata(path)
    except errors.NotASafetensorsRepoError:
        raise ValueError(
            f"{path} has no model.safetensors or model.safetensors.index.json. "
            "Name a model folder or one safetensors file."
        ) from None
    except (errors.SafetensorsParsingError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a valid safetensors checkpoint: {error}") from None
    for file, contents in metadata.files_metadata.items():
        shard = _shard_path(path, file)
        with shard.open("rb") as stream:
            data_start = 8 + int.from_bytes(stream.read(8), "little")
        data_bytes = max((info.data_offsets[1] for info in contents.tensors.values()), default=0)
        if (size := shard.stat().st_size) < data_start + data_bytes:
            raise ValueError(
                f"{shard} is truncated: it has {size} of {data_start + data_bytes} bytes. "
                "Download it again."
            )
    return metadata


def _hub_metadata(name: str) -> Any:
    cached = None
    try:
        cached = hub.try_to_load_from_cache(name, "model.safetensors")
        if not isinstance(cached, str):
            return hub.get_safetensors_metadata(name)
    except errors.HFValidationError:
        raise ValueError(f"{name} is not a file or folder, nor a name like owner/model.") from None
    except Exception as error:  # The client's errors share no base class.
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"{name} is not a file or folder, and its safetensors cannot be had from the hub. "
            f"Check the name, your connection and your login. ({cause})"
        ) from None
    return _local_metadata(Path(cached))


def _fold_quantization_parts(headers: dict[str, TensorHeader]) -> list[TensorHeader]:
    for name in list(headers):
        module, _, part = name.rpartition(".")
        owner = headers.get(f"{module}.weight") or headers.get(f"{module}.qweight")
        if part in _QUANTIZATION_PARTS and owner and owner.dtype not in FLOAT_DTYPES:
            nbytes = owner.nbytes + headers.pop(name).nbytes
            headers[owner.name] = dataclasses.replace(owner, nbytes=nbytes, quantized=True)
    return sorted(headers.values(), key=lambda header: header.name)
