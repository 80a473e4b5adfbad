// Replaces MLX's kernel logging with nothing.
