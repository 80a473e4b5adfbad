"""Which files a command may write."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from mlx_commit.files import FilePath

# Beside a model, a file with one of these endings is taken to be an earlier output.
_PICTURES = (".html", ".png", ".svg", ".pdf")


def check_output(
    path: FilePath | None,
    *,
    others: Iterable[FilePath | None] = (),
    models: Iterable[str | None] = (),
) -> None:
    """Refuse, before the work starts, an output that cannot be written or would destroy a file.

    `others` are the files that the command reads, and its other outputs.
    """
    if path is None:
        return
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if Path(path).exists() and not target.is_file():  # a pipe or a device
        return
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {Path(path).parent}")
    if not all(os.access(each, os.W_OK) for each in (target, target.parent) if each.exists()):
        raise ValueError(f"cannot write {path}: permission denied")
    if _is_standard_input(target) or any(_is_same(target, other) for other in others if other):
        raise ValueError(f"cannot write {path}: this command also uses it; name a different file")
    if any(_is_of_model(Path(path), model) for model in models if model):
        raise ValueError(f"cannot write {path}: it would overwrite a model's file; name another")


def _is_same(path: Path, other: FilePath) -> bool:
    if path.exists() and Path(other).exists():
        return path.samefile(other)
    return os.path.realpath(path) == os.path.realpath(other)


def _is_standard_input(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(0))
    return False


def _is_of_model(path: Path, model: str) -> bool:
    from huggingface_hub.constants import HF_HUB_CACHE

    target = path.resolve()
    if ".safetensors" in (path.suffix, target.suffix):
        return True
    if target.is_relative_to(Path(HF_HUB_CACHE).resolve()):
        return target.exists()
    place = Path(model).expanduser()
    if not place.exists() or not target.exists():
        return False
    if target.is_relative_to(place.resolve()):
        return not _is_earlier_output(target)
    # The model's files may be links to other places, or lie beside a safetensors file.
    beside = (place if place.is_dir() else place.parent).iterdir()
    return any(_is_same(target, file) and not _is_earlier_output(file) for file in beside)


def _is_earlier_output(path: Path) -> bool:
    from mlx_commit import CommitPolicy
    from mlx_commit.evaluation.precision import PrecisionPlan

    for load in (CommitPolicy.load, PrecisionPlan.load):
        with contextlib.suppress(ValueError):
            load(path)
            return True
    return path.suffix.lower() in _PICTURES
