"""Put the fused ops under mlx-vlm's DiffusionGemma, LLaDA2 and Nemotron generation."""

from mlx_commit.integrations.vlm_patch.patcher import HostChangedError, Patch, patch, unpatch

__all__ = ["HostChangedError", "Patch", "patch", "unpatch"]
