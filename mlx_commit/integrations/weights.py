"""Which safetensors files make up a checkpoint."""

import json
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

INDEX = "model.safetensors.index.json"
PATTERNS = ["model*.safetensors", "weights.safetensors"]
# Subfolders, the `._` files of macOS, and the same weights in another dtype, as in `model.fp32-*`.
IGNORED = ["*/*", ".*", "model.[!s]*.safetensors"]

_SHARD = re.compile(r"(.*-)(\d+)-of-(\d+)\.safetensors")


def weight_files(folder: Path) -> list[Path]:
    """The files of the checkpoint in a folder."""
    names = [path.name for path in folder.iterdir() if path.is_file()]
    return [folder / name for name in choose_files(names, folder / INDEX)]


def is_complete(folder: Path) -> bool:
    try:
        return bool(weight_files(folder))
    except ValueError:
        return False


def choose_files(names: Collection[str], index: Path | None) -> list[str]:
    """The checkpoint's files among `names`.

    Converters often copy the shard index of the original, so one that names no file is ignored.
    """
    chosen = _indexed(index) if index and index.is_file() else set()
    if chosen.isdisjoint(names):
        chosen = _matching(names, PATTERNS) or _matching(names, ["*.safetensors"])
    if not chosen:
        raise ValueError("it has no weights in the safetensors format, such as model.safetensors")
    for shard in filter(None, map(_SHARD.fullmatch, sorted(chosen))):
        stem, number, count = shard.groups()
        if 1 < int(number) <= int(count):
            chosen.add(f"{stem}{int(number) - 1:0{len(number)}}-of-{count}.safetensors")
        # Some checkpoints count their shards from 0.
        from_zero = f"{stem}{0:0{len(number)}}-of-{count}.safetensors" in names
        if int(number) + from_zero < int(count):
            chosen.add(f"{stem}{int(number) + 1:0{len(number)}}-of-{count}.safetensors")
    if missing := sorted(chosen.difference(names)):
        raise ValueError(f"its shard {missing[0]} is missing; download the model again")
    return sorted(chosen)


def _matching(names: Iterable[str], patterns: list[str]) -> set[str]:
    wanted = {name for name in names for pattern in patterns if fnmatchcase(name, pattern)}
    return {name for name in wanted if not any(fnmatchcase(name, other) for other in IGNORED)}


def _indexed(index: Path) -> set[str]:
    try:
        return set(map(str, json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its {INDEX} is damaged; delete it or download it again") from error
