"""The hooks in mlx-vlm."""
