"""A model's files, in a folder or at one commit of the Hugging Face Hub."""

import contextlib
import functools
import gc
import glob
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from mlx_commit.files import write_file
from mlx_commit.integrations.hub import weights

# All that mlx-lm fetches besides weights, so that a cache which we have filled serves it too.
_SMALL_FILES = ("*.json", "*.jsonl", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py")
# A model loads without these, but with another chat template or other end tokens.
_SILENT_IF_MISSING = ("tokenizer_config.json", "generation_config.json", "chat_template.jinja")


@dataclass(frozen=True)
class Repository:
    """With a `commit`, files are downloaded into `folder`. Without one, it holds all there is."""

    name: str
    folder: Path
    commit: str | None = None
    files: Collection[str] = ()
    """What the model has on the hub, as far as is known."""

    def fetch(self, names: Collection[str]) -> Path:
        """The folder, with those of `names` that can be had."""
        if self.commit and (missing := self._missing(names)):
            _download(self.name, self.commit, missing)
        return self.folder

    def with_small_files(self) -> Path:
        """The folder, with the configs and the tokenizer."""
        self.fetch(self._small_files)
        if missing := self._missing(_SILENT_IF_MISSING):
            _on_hub.cache_clear()  # so that the next try asks the hub again
            raise ValueError(
                f"the cached copy of {self.name} lacks {missing[0]}, and the Hugging Face Hub "
                "cannot be reached; connect once to fetch the rest"
            )
        return self.folder

    def weight_files(self) -> list[Path]:
        """The checked weights, with all else that the model needs beside them."""
        if not self.commit:
            return weights.weight_files(self.folder)
        files = weights.weight_files(self.fetch([*self._small_files, *self.weight_names()]))
        # Only now may the cache's `main`, which is what loads offline, move to this commit.
        # The hub's client can only move it to the hub's newest, which by now may be another.
        refs = self.folder.parents[1] / "refs"
        with contextlib.suppress(OSError):  # The cache may be read-only.
            refs.mkdir(exist_ok=True)
            write_file(refs / "main", self.commit.encode())
        return files

    def weight_names(self) -> list[str]:
        """The checkpoint's files on the hub."""
        return weights.choose_files(self.files, self.fetch([weights.INDEX]) / weights.INDEX)

    @property
    def _small_files(self) -> list[str]:
        return [name for name in self.files if any(fnmatchcase(name, p) for p in _SMALL_FILES)]

    def _missing(self, names: Collection[str]) -> list[str]:
        return [name for name in names if name in self.files and not (self.folder / name).is_file()]


def locate(name: str | Path) -> Repository:
    """A folder, the hub's newest commit, or else the cached one. Nothing large is downloaded."""
    if name == "":  # as an unset shell variable gives; Path would read it as the current folder
        raise ValueError("the model's name is empty; give a hub name or a folder")
    folder = Path(name).expanduser()
    return Repository(str(name), folder) if folder.exists() else _on_hub(str(name))


@contextlib.contextmanager
def asking_hub(name: str) -> Iterator[None]:
    """Put whatever the hub's client raises in one line. Its errors share no base class."""
    try:
        yield
    except errors.HFValidationError as error:
        raise ValueError(f"{name} is neither a folder nor a hub name like owner/model") from error
    except Exception as error:
        raise ValueError(
            f"{name} is not a folder and could not be fetched from the Hugging Face Hub; check "
            "the name, your connection and, for a gated model, your login "
            f"({textwrap.shorten(str(error), 200)})"
        ) from error


@functools.cache
def _on_hub(name: str) -> Repository:
    """Cached, so that all of a model's files come from one commit."""
    with asking_hub(name):
        try:
            info = hub.model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception:
            with contextlib.suppress(errors.LocalEntryNotFoundError):
                return _cached(name)
            raise
    storage = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=name, repo_type="model")
    files = frozenset(file.rfilename for file in info.siblings or ())
    return Repository(name, storage / "snapshots" / str(info.sha), info.sha, files)


def _cached(name: str) -> Repository:
    folder = hub.snapshot_download(name, ignore_patterns="*", local_files_only=True)
    try:
        files = [file.path for file in hub.get_cached_repo_tree(name)]
    except errors.CachedRepoTreeNotFoundError:
        # Cached file by file, which leaves no listing. Nearly every model has this one.
        files = ["tokenizer_config.json"]
    return Repository(name, Path(folder), files=files)


def _download(name: str, commit: str, files: list[str]) -> None:
    """Asking for a commit, and not for `main`, leaves the cache's ref where it is."""
    with asking_hub(name):
        hub.snapshot_download(name, revision=commit, allow_patterns=list(map(glob.escape, files)))
    # The hub's bars close only once collected, and until then our output would land on top of them.
    gc.collect()
