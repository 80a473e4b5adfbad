"""Which safetensors files make up a checkpoint, and whether they are whole."""

import json
import re
import textwrap
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from safetensors import SafetensorError, safe_open

INDEX = "model.safetensors.index.json"
PATTERNS = ["model*.safetensors", "weights.safetensors"]
_STRAY = ["*/*", ".*"]  # subfolders, and the `._` files that macOS writes on shared drives
# The last is the same weights in another dtype, as in `model.fp32-00001-of-00002.safetensors`.
IGNORED = [*_STRAY, "model.[!s]*.safetensors"]

_SHARD = re.compile(r"(.*-)(\d+)-of-(\d{1,6})\.safetensors")


def weight_files(folder: Path) -> list[Path]:
    """The files of the checkpoint in a folder."""
    names = [path.name for path in folder.iterdir() if path.is_file()]
    return [folder / name for name in choose_files(names, folder / INDEX)]


def is_complete(folder: Path) -> bool:
    try:
        return bool(weight_files(folder))
    except (ValueError, FileNotFoundError):
        return False


def check_file(path: Path) -> None:
    """Refuse a file whose header does not describe its bytes. No weights are read."""
    try:
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        cause = textwrap.shorten(str(error), 120)
        raise ValueError(
            f"{path.name} is truncated or not a valid safetensors file; download it again ({cause})"
        ) from None


def choose_files(names: Collection[str], index: Path | None) -> list[str]:
    """The checkpoint's files among `names`.

    Converters often copy the shard index of the original, so one that names no file is ignored.
    """
    chosen = _indexed(index) if index and index.is_file() else set()
    if chosen.isdisjoint(names):
        chosen = _matching(names, PATTERNS, IGNORED) or _matching(names, ["*.safetensors"], _STRAY)
        chosen |= _sibling_shards(min(chosen, default=""))
    if not chosen:
        raise ValueError("it has no model.safetensors, and no weights in other safetensors files")
    if missing := sorted(chosen.difference(names)):
        raise FileNotFoundError(f"its shard {missing[0]} is missing; download the model again")
    return sorted(chosen)


def _sibling_shards(first: str) -> set[str]:
    """All the names of the series whose lowest is `first`. Some count their shards from 0."""
    if not (shard := _SHARD.fullmatch(first)):
        return set()
    stem, number, count = shard.groups()
    numbers = range(int(count)) if int(number) == 0 else range(1, int(count) + 1)
    return {f"{stem}{n:0{len(number)}}-of-{count}.safetensors" for n in numbers}


def _matching(names: Iterable[str], patterns: list[str], ignored: list[str]) -> set[str]:
    wanted = {name for name in names for pattern in patterns if fnmatchcase(name, pattern)}
    return {name for name in wanted if not any(fnmatchcase(name, other) for other in ignored)}


def _indexed(index: Path) -> set[str]:
    try:
        return set(map(str, json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its {INDEX} is damaged; delete it or download it again") from error
