"""Numbers that the tools share with their commands' help, which must load quickly."""

DEFAULT_MAX_TOKENS = 32
DEFAULT_TRIALS = 64

# MLX's affine quantisation.
BIT_WIDTHS = (2, 3, 4, 5, 6, 8)
GROUP_SIZE = 64
