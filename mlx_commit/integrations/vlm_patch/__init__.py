"""The released home of ``patch``, which :mod:`mlx_commit.integrations.patching` implements."""

from mlx_commit.integrations.patching import HostChangedError, Patch, patch, unpatch

__all__ = ["HostChangedError", "Patch", "patch", "unpatch"]
