"""Which safetensors files make up a checkpoint, and whether they are whole."""

import contextlib
import json
import re
import tempfile
import textwrap
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from safetensors import SafetensorError, safe_open

INDEX = "model.safetensors.index.json"
_MAIN = ["model*.safetensors", "weights.safetensors"]
_STRAY = ["*/*", ".*"]  # subfolders, and the `._` files that macOS writes on shared drives
# The last is the same weights in another dtype, as in `model.fp32-00001-of-00002.safetensors`.
_IGNORED = [*_STRAY, "model.[!s]*.safetensors"]

_SHARD = re.compile(r"(.*-)(\d+)-of-(\d{1,6})\.safetensors")


def weight_files(folder: Path) -> list[Path]:
    """The files of the checkpoint in a folder, once their headers have been checked.

    A file stands for itself.
    """
    if not folder.is_dir():
        _tensor_names(folder)
        return [folder]
    indexed = _indexed(folder / INDEX)
    names = {path.name for path in folder.iterdir()} | indexed
    chosen = choose_files([name for name in names if (folder / name).is_file()], folder / INDEX)
    homes: dict[str, str] = {}
    for name in chosen:
        for tensor in _tensor_names(folder / name):
            if homes.setdefault(tensor, name) != name and name not in indexed:
                raise ValueError(
                    f"{homes[tensor]} and {name} both hold {tensor}; remove the files of one set"
                )
    return [folder / name for name in chosen]


@contextlib.contextmanager
def without_strays(folder: Path) -> Iterator[Path]:
    """The folder for a host's loader, which would merge other weights into the checkpoint's."""
    strays = set(folder.glob("*.safetensors")).difference(weight_files(folder))
    if not strays:
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in set(folder.iterdir()) - strays:
            Path(links, path.name).symlink_to(path.absolute())
        yield Path(links)


def _tensor_names(path: Path) -> list[str]:
    """Refuses a file whose header does not describe its bytes. No weights are read."""
    try:
        with safe_open(path, framework="numpy") as file:
            return list(file.keys())
    except SafetensorError as error:
        cause = textwrap.shorten(str(error), 120)
        raise ValueError(
            f"{path.name} is truncated or not a valid safetensors file; download it again ({cause})"
        ) from None


def choose_files(names: Collection[str], index: Path) -> list[str]:
    """The checkpoint's files among `names`.

    Converters often copy the shard index of the original, so one that names no file is ignored.
    What an index names beside its `model*` files, such as a drafting head, may be absent.
    """
    indexed = _indexed(index)
    chosen = _matching(indexed, _MAIN, _STRAY) or indexed
    if chosen.isdisjoint(names):
        chosen = _matching(names, _MAIN, _IGNORED) or _matching(names, ["*.safetensors"], _STRAY)
        if shards := sorted(filter(_SHARD.fullmatch, chosen)):
            series = _sibling_shards(shards[0])
            # Beside a whole file, part of a series is left over from another set.
            is_left_over = "model.safetensors" in chosen and not series <= chosen
            chosen = chosen - series if is_left_over else chosen | series
    else:
        chosen = chosen | indexed.intersection(names)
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
    if not index.is_file():
        return set()
    try:
        return set(map(str, json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its {INDEX} is damaged; delete it or download it again") from error
