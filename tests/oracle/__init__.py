"""What each op should return, in float64 NumPy. Nothing here imports MLX or the package."""
