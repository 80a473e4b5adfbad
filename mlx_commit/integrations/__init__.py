"""Adapters for mlx-vlm, mlx-lm and mlx-audio."""
