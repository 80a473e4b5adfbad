"""What every kind of layer shares: a mark to go back to, and a copy of its state."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import CacheList


class Mark:
    """Where one layer's cache stood. It sees each later pass, and can take tokens back once.

    `fed` is the number of tokens since the mark, and `counts` says how many each row keeps.
    """

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def before_pass(self, fed: int) -> Callable[[], None] | None:
        """May return what to call when the pass is over, also if it fails."""
        return None

    def after_pass(self, fed: int, width: int) -> None:
        """The pass began at `fed`."""

    def reaches(self, counts: Sequence[int]) -> bool:
        """Whether `keep` can serve these counts. It always can between two passes."""
        return True

    def keep(self, fed: int, counts: Sequence[int]) -> bool:
        """Returns whether that left work for the device."""
        raise NotImplementedError


def layers_of(cache: Sequence[Any]) -> list[Any]:
    """The caches, with each `CacheList` opened."""
    layers = []
    for layer in cache:
        if type(layer) is CacheList:
            layers += layers_of(layer.caches)
        else:
            layers.append(layer)
    return layers


def snapshot(layer: Any) -> Any:
    """A copy that later passes leave alone. It shares memory until one of the two is written."""
    twin = copy.copy(layer)
    # `x[i] = y` and `x -= y` change the Python object, so each array needs a second one.
    vars(twin).update(
        tree_map(lambda x: copy.copy(x) if isinstance(x, mx.array) else x, vars(layer))
    )
    return twin


def restore(layer: Any, saved: Any) -> None:
    """Make `layer` what `saved` is. They then share their arrays."""
    vars(layer).clear()
    vars(layer).update(vars(saved))
