"""Things that some tests need and a machine may lack."""

import functools
import os
import shutil

import pytest


def missing(reason):
    """Skip the test, or fail it where everything must be present, as in CI."""
    if os.environ.get("MLX_COMMIT_REQUIRE_ALL") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require_program(*names):
    """The path of the first of these programs that is installed."""
    for name in names:
        if path := shutil.which(name):
            return path
    return missing(f"{' or '.join(names)} is not installed")


def require_model(*names):
    """The folder of the first of these hub models that is cached or can be downloaded."""
    for name in names:
        folder, error = _download(name)
        if folder:
            return folder
    return missing(f"{' or '.join(names)} cannot be downloaded: {error}")


@functools.cache
def _download(name):
    try:
        from huggingface_hub import snapshot_download

        return snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]), None
    except Exception as error:
        return None, error
