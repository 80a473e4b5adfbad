"""Import MLX first, so that a missing backend is reported with its fix."""

import sys

try:
    import mlx.core  # noqa: F401
except ImportError as error:
    if sys.platform != "linux":
        raise
    raise ImportError(
        f"MLX cannot be loaded ({error}). On Linux it needs a backend of its own version: install "
        'mlx-commit with the extra [cpu], [cuda12] or [cuda13], or run pip install -U "mlx[cpu]".'
    ) from error
