"""What is timed, against what, and how. It needs only MLX."""
