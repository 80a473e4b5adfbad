"""The weights of a sparse expected embedding."""

import numpy as np


def sparse_weights(probabilities, resolution):
    """``[positions, vocab]``, from probabilities of that shape."""
    weights = np.where(probabilities * resolution >= 1, probabilities, 0)
    for row, light in zip(weights, probabilities - weights, strict=True):
        through = np.cumsum(light)
        points = min(int(np.ceil(through[-1] * resolution)), resolution)
        marks = (np.arange(points) + 0.5) * through[-1] / max(points, 1)
        np.add.at(row, np.searchsorted(through, marks, side="right"), through[-1] / max(points, 1))
    return weights
