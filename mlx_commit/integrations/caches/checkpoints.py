"""Going back over passes that nobody said might be taken back."""

from collections.abc import Sequence
from typing import Any

from mlx_lm.models import cache as host

from mlx_commit.integrations.caches.marks import layers_of, restore, snapshot

_GROWING = (host.KVCache, host.QuantizedKVCache)


def trim(cache: list[Any], count: int) -> bool:
    """Take back the last `count` tokens of one row, if the cache has forgotten nothing."""
    for layer in layers_of(cache):
        # These say that they trim, but one keeps the keys, and the other may have dropped some.
        is_cut = isinstance(layer, host.ChunkedKVCache) and layer.start_position > 0
        if is_cut or isinstance(layer, host.ConcatenateKVCache):
            return False
    return bool(host.trim_prompt_cache(cache, count) == count)


def forgets(cache: Sequence[Any]) -> bool:
    """Whether `trim` can come to fail."""
    return any(type(layer) not in _GROWING for layer in layers_of(cache))


class Checkpoint:
    """A row's cache as it stands, after `length` tokens, to return to any number of times."""

    def __init__(self, cache: Sequence[Any], length: int) -> None:
        self.length = length
        # Holding on to a growing cache's arrays would make its next pass copy them.
        self._saved = [
            (layer, layer.offset if type(layer) in _GROWING else snapshot(layer))
            for layer in layers_of(cache)
        ]

    def restore(self) -> None:
        for layer, saved in self._saved:
            if isinstance(saved, int):
                layer.trim(layer.offset - saved)
            else:
                restore(layer, snapshot(saved))
