"""The one way in which files are written, and the one reader of policies and plans."""

import io
import json
import os
import shutil
import uuid
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
FilePath = str | os.PathLike[str]

DOCUMENT_VERSION = 1
# A plan for a model of a hundred layers takes about 50 kB.
MAX_DOCUMENT_BYTES = 16 << 20


def write_file(path: FilePath, content: bytes) -> None:
    """Replace a file atomically: after a failure, such as a full disk, it is as it was.

    A symbolic link is followed and permissions are kept. A pipe or a device is written to.
    """
    if Path(path).exists():
        with Path(path).open("ab") as existing:  # A rename alone would replace a read-only file.
            if not Path(path).is_file():
                existing.write(content)
                return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def write_figure(path: FilePath, figure: Any) -> None:
    """Write a matplotlib figure, in the format that the name's ending gives."""
    image = io.BytesIO()
    figure.savefig(image, format=Path(path).suffix[1:] or None, dpi=110)
    write_file(path, image.getvalue())


def read_file(path: FilePath, max_bytes: int) -> bytes:
    """A file's content. A larger one is refused unread, and a pipe once it passes the limit."""
    with Path(path).open("rb") as file:
        if os.fstat(file.fileno()).st_size <= max_bytes:
            content = file.read(max_bytes + 1)
            if len(content) <= max_bytes:
                return content
    raise ValueError(f"it is larger than the limit of {max_bytes >> 20} MiB.")


def write_document(path: FilePath, fields: dict[str, Any]) -> None:
    """Write `fields` as versioned JSON."""
    text = json.dumps({"version": DOCUMENT_VERSION, **fields}, indent=2)
    write_file(path, f"{text}\n".encode())


def read_document(path: FilePath, kind: str, keys: Collection[str], build: Callable[..., T]) -> T:
    """`build(**fields)` for a file of `write_document`. Errors call the file a `kind`."""
    try:
        fields = json.loads(read_file(path, MAX_DOCUMENT_BYTES), object_pairs_hook=without_repeats)
        if not isinstance(fields, dict):
            raise ValueError("it must hold one JSON object.")
        version = fields.pop("version", None)
        if version is not None and (version is True or version != DOCUMENT_VERSION):
            raise ValueError(
                f"its version is {version!r}, and this release reads {DOCUMENT_VERSION}."
            )
        if unknown := [key for key in fields if key not in keys]:
            raise ValueError(f"unknown key {unknown[0]!r}. The keys are: {', '.join(keys)}.")
        if version is None:
            raise ValueError(f'it has no version. Add "version": {DOCUMENT_VERSION}.')
        return build(**fields)
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"Cannot read the {kind} in {path}: {error}") from None


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object, for `object_pairs_hook`. By default the last of two equal keys would win."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {key!r} is given twice.")
        fields[key] = value
    return fields
