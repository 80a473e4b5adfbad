"""Whether a model may be given drafts, up to what length, and at what cost."""

import logging
import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.quantized import QuantizedEmbedding
from mlx.utils import tree_flatten
from mlx_lm.models import cache as host

from mlx_commit.integrations.caches.marks import layers_of
from mlx_commit.integrations.caches.tentative import MARKS, Tentative

_log = logging.getLogger(__name__)

# How far the same token's logits may move between two passes, as a share of their spread.
# One token too many or too few in the cache moves SmolLM2's by 0.7 or more.
_FLOAT32_TOLERANCE = 0.02
_HALF_TOLERANCE = 0.3


class _Profile:
    """What is known of one model. It holds no part of it."""

    def __init__(self, model: Any) -> None:
        modules = model.modules() if isinstance(model, Module) else []
        self.files = {kind.__module__ for kind in {type(model), *map(type, modules)}}
        self.has_delta_rule = any(
            hasattr(sys.modules.get(file), "gated_delta_update") for file in self.files
        )
        self.exact_lengths = {
            rows: min((_exact_length(module, rows) for module in modules), default=math.inf)
            for rows in (1, 2)
        }
        tables = (x for x in modules if isinstance(x, Embedding | QuantizedEmbedding))
        self.token_count = min((len(table.weight) for table in tables), default=16)
        self.limits: dict[tuple[frozenset[type], int], float] = {}
        self.has_warned = False


_profiles: dict[int, _Profile] = {}  # by id, since a module has no hash


def _profile(model: Any) -> _Profile:
    if (profile := _profiles.get(id(model))) is None:
        weakref.finalize(model, _profiles.pop, id(model), None)
        profile = _profiles[id(model)] = _Profile(model)
    return profile


def _exact_length(module: Any, rows: int) -> float:
    """The length past which a draft changes what this module makes of the tokens before it."""
    name = type(module).__name__
    if name == "DynamicNTKScalingRoPE":  # Its base follows the pass's last token.
        return int(module.max_position_embeddings)
    if getattr(module, "block_sparse", False):  # Phi-3-small lets a token see later ones.
        return 0
    # These two count a row's padding as positions, and an uneven rewind changes the padding.
    if rows > 1 and name == "KVReuseAttention":
        return 0
    if rows > 1 and getattr(module, "is_sparse_attn", False):
        return int(module.index_block_size * module.index_topk_blocks)
    return math.inf


def rereads(model: Any, cache: list[Any]) -> bool:
    """Whether `Tentative.keep` feeds the kept tokens to the model again. It runs no pass."""
    kinds = set(map(type, layers_of(cache)))
    if host.ArraysCache in kinds and not _profile(model).has_delta_rule:
        return True
    return not kinds <= MARKS.keys()


def draft_limit(model: Any, cache: list[Any]) -> float:
    """The longest sequence that a pass with a draft may reach: usually inf, and 0 for no drafts.

    The first call for a model and a kind of cache tries the rollback, in two small passes on
    caches of its own.
    """
    profile, layers = _profile(model), layers_of(cache)
    rows = min(_row_count(layers), 2)
    key = frozenset(map(type, layers)), rows
    if key not in profile.limits:
        fault = _find_fault(model, cache, profile, rows)
        profile.limits[key] = 0 if fault else profile.exact_lengths[rows]
        if fault and not profile.has_warned:
            profile.has_warned = True
            _log.warning("this model gets no drafts%s: %s", " in batches" * (rows > 1), fault)
    return profile.limits[key]


def _row_count(layers: Sequence[Any]) -> int:
    for layer in layers:
        if isinstance(layer, host.ArraysCache):
            return int(layer.batch_size)
        if isinstance(offset := getattr(layer, "offset", None), mx.array):
            return offset.size
    return 1


def _find_fault(model: Any, cache: list[Any], profile: _Profile, rows: int) -> str | None:
    if not profile.exact_lengths[rows]:
        return "a draft would change its logits"
    for kind in map(type, layers_of(cache)):
        if kind not in MARKS and (rows > 1 or kind.__module__ not in profile.files):
            return f"tokens cannot be taken back from a {kind.__name__}"
    try:
        drift, tolerance = _try_rollback(model, cache, profile.token_count, rows)
    except Exception as error:  # The model's own code runs here, and plain decoding may be fine.
        return f"taking tokens back raised {error!r}"
    return None if drift <= tolerance else "taking tokens back changed its logits"


def _try_rollback(model: Any, cache: list[Any], token_count: int, rows: int) -> tuple[float, float]:
    """Read three tokens, take some back, and read the next again: its logits must not change."""
    scratch = _empty_like(cache, iter(layers_of(host.make_prompt_cache(model))), rows)
    # The lowest ids are often untrained, and so all alike.
    token_ids = [token_count // share for share in (13, 3, 7, 5)]
    inputs = mx.array([token_ids[row : row + 3] for row in range(rows)])
    each, counts = mx.arange(rows), mx.arange(rows) + 1
    tentative = Tentative(model, scratch)
    logits = tentative(inputs)
    mx.eval(logits)  # Ranks must meet in the same order, whatever `keep` evaluates on each.
    tentative.keep(range(1, rows + 1))
    again = model(inputs[each, counts][:, None], cache=scratch)[:, 0]
    state: Any = tree_flatten([layer.state for layer in scratch])
    dtypes = {x.dtype for _, x in state if isinstance(x, mx.array)}
    is_half = {logits.dtype, *dtypes} & {mx.float16, mx.bfloat16}
    return _drift(logits[each, counts], again), _HALF_TOLERANCE if is_half else _FLOAT32_TOLERANCE


def _drift(expected: mx.array, actual: mx.array) -> float:
    banned = mx.isneginf(expected) & mx.isneginf(actual)
    expected, actual = (mx.where(banned, 0, x.astype(mx.float32)) for x in (expected, actual))
    spread = mx.maximum(expected.std(axis=-1), 1e-30)
    return float(((actual - expected).std(axis=-1) / spread).max())


def _empty_like(cache: Sequence[Any], new_layers: Iterator[Any], rows: int) -> list[Any]:
    """Empty caches of the same kinds. Only the model can make those of its own classes."""
    empty = []
    for layer in cache:
        if type(layer) is host.CacheList:
            empty.append(host.CacheList(*_empty_like(layer.caches, new_layers, rows)))
            continue
        new = next(new_layers, None)
        match type(layer):
            case host.KVCache | host.ConcatenateKVCache:
                new = type(layer)()
            case host.QuantizedKVCache:
                new = host.QuantizedKVCache(layer.group_size, layer.bits)
            case host.ChunkedKVCache:
                new = host.ChunkedKVCache(layer.chunk_size)
            case host.RotatingKVCache:
                new = host.RotatingKVCache(layer.max_size, layer.keep)
            case host.ArraysCache:
                new = host.ArraysCache(len(layer.cache))
            case host.BatchKVCache:
                new = host.BatchKVCache([0] * rows)
            case host.BatchRotatingKVCache:
                new = host.BatchRotatingKVCache(layer.max_size, [0] * rows)
        empty.append(new)
    return empty
