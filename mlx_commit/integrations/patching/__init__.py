"""Put the fused ops under mlx-lm's and mlx-vlm's own generation."""

from mlx_commit.integrations.patching.patcher import HostChangedError, Patch, patch, unpatch

__all__ = ["HostChangedError", "Patch", "patch", "unpatch"]
