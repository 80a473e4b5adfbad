"""The hooks in mlx-lm."""
