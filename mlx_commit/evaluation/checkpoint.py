"""The tensors of a safetensors checkpoint, read from its headers."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import mlx.core as mx
from huggingface_hub import errors

from mlx_commit.integrations.hub import weights
from mlx_commit.integrations.hub.repository import asking_hub, locate

FLOAT_DTYPES = {"F16": mx.float16, "BF16": mx.bfloat16, "F32": mx.float32}
# A quantised weight is stored under one of these endings, in a dtype that is no wide float.
_PACKED = (".weight", ".qweight", ".weight_packed", ".compressed", "_blocks", ".blocks", "")
_PART = re.compile(
    r"""(?P<module>.*?)(
        [._]scales | \.(biases|global_scale)  # MLX and gpt-oss
        | \.(qzeros|g_idx)  # GPTQ and AWQ
        | \.(weight|input)_(global_)?scale(_inv|_2)? | _scale(_inv)?  # FP8 and compressed-tensors
        | \.(weight|input)_(shape|zero_point|g_idx)
        | \.weight\.((nested_)?(absmax|quant_map)|quant_state\..*)  # bitsandbytes, 4 bits
        | \.(SCB|weight_format)  # and 8
    )""",
    re.VERBOSE,
)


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
    try:
        files = _metadata(model)
    except (ValueError, FileNotFoundError) as error:
        if not Path(model).expanduser().is_dir():
            raise
        raise type(error)(f"Cannot read {model}: {error}.") from None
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
    for shard in locate(model).weight_files():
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


def _metadata(model: str | Path) -> list[Any]:
    """The header of each file. Of a file that is not in the cache, the hub sends only that."""
    repository = locate(model)
    if not repository.commit:
        return [_local_metadata(path) for path in repository.weight_files()]

    def header(name: str) -> Any:
        if (path := repository.folder / name).is_file():
            return _local_metadata(*weights.weight_files(path))
        with asking_hub(repository.name):
            return hub.parse_safetensors_file_metadata(
                repository.name, name, revision=repository.commit
            )

    with ThreadPoolExecutor() as threads:
        return list(threads.map(header, repository.weight_names()))


def _local_metadata(path: Path) -> Any:
    try:
        return hub.parse_local_safetensors_file_metadata(path)
    except (errors.SafetensorsParsingError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a valid safetensors file: {error}") from None


def _fold_quantization_parts(headers: dict[str, TensorHeader]) -> list[TensorHeader]:
    for part in filter(None, map(_PART.fullmatch, list(headers))):
        owners = (headers.get(part["module"] + ending) for ending in _PACKED)
        owner = next(filter(None, owners), None)
        # bitsandbytes may store its packed weights under a float dtype.
        if owner and (owner.dtype not in FLOAT_DTYPES or ".weight." in part[2]):
            nbytes = owner.nbytes + headers.pop(part.string).nbytes
            headers[owner.name] = dataclasses.replace(owner, nbytes=nbytes, quantized=True)
    # In a format that is not listed here, a weight of integers or 8-bit floats is quantised too.
    for name, header in headers.items():
        is_weight = "weight" in name.rpartition(".")[2] and len(header.shape) > 1
        if is_weight and header.dtype not in (*FLOAT_DTYPES, "F64"):
            headers[name] = dataclasses.replace(header, quantized=True)
    return sorted(headers.values(), key=lambda header: header.name)
