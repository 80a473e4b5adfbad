"""Quantise a loaded model's weights, and say what each one lost."""

import copy
import dataclasses
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.utils import tree_unflatten

from mlx_commit.integrations.hub.loading import on_cpu

from .defaults import BIT_WIDTHS, GROUP_SIZE
from .tensor_names import is_router, kind_of

# As mlx-lm's `quant_predicate`: False, or the keywords of the module's `to_quantized`.
QuantPredicate = Callable[[str, Any], bool | dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class TensorError:
    """What quantising cost one weight. The errors are over its finite values."""

    name: str
    bits: int
    mean_error: float  # mean |restored - original|
    relative_error: float  # mean_error / mean |original|
    non_finite: int  # NaNs and infinities among the restored values


def quantization_options(bits: int) -> dict[str, Any]:
    if bits not in BIT_WIDTHS:
        raise ValueError(f"Weights cannot have {bits} bits. Use one of {BIT_WIDTHS}.")
    return {"group_size": GROUP_SIZE, "bits": bits, "mode": "affine"}


def mlp_predicate(bits: int) -> QuantPredicate:
    """Chooses the MLP weights alone."""
    options = quantization_options(bits)

    def predicate(path: str, module: Any) -> bool | dict[str, Any]:
        name = f"{path}.weight"
        return kind_of(name) == "mlp" and not is_router(name) and options

    return predicate


def copy_model(model: Any) -> Any:
    """A copy whose layers can be replaced without touching `model`."""
    # A compiled function cannot be copied, and need not be.
    copies = {
        id(value): value
        for module in model.modules()
        for value in vars(module).values()
        if callable(value) and not isinstance(value, Module) and not inspect.ismethod(value)
    }
    twin = copy.deepcopy(model, copies)
    # DiffusionGemma's encoder borrows the decoder's layers through a weak reference.
    for module in twin.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, weakref.ref) and id(value()) in copies:
                setattr(module, name, weakref.ref(copies[id(value())]))
    return twin


def quantize_weights(
    model: Any, predicate: QuantPredicate, stored_dtype: mx.Dtype
) -> list[TensorError]:
    """Quantise the chosen weights in place, as they would be from a checkpoint of `stored_dtype`.

    MLX's quantised matmul is very slow on a CPU, so there each weight is replaced by its
    dequantised values instead: the same model, with no memory saved.
    """
    errors, packed_modules = [], []
    for owners in _weight_owners(model):
        name, first = owners[0]
        options = predicate(name, first)
        if not isinstance(options, dict):
            continue
        original = first.weight
        for path, module in owners:
            module.weight = original.astype(stored_dtype)
            packed = module.to_quantized(**options)
            packed.set_dtype(original.dtype)
            module.weight = mx.dequantize(packed.weight, packed.scales, packed.biases, **options)
            packed_modules.append((path, packed))
        errors.append(_tensor_error(f"{name}.weight", options["bits"], original, first.weight))
    if packed_modules and not on_cpu():
        model.update_modules(tree_unflatten(packed_modules))
    mx.eval(model.parameters())
    return errors


def _weight_owners(model: Any) -> list[list[tuple[str, Any]]]:
    """The modules that hold each quantisable weight. A tied one is known by its embedding."""
    modules = [
        (path, module)
        for path, module in reversed(model.named_modules())
        if hasattr(module, "to_quantized") and module.weight.shape[-1] % GROUP_SIZE == 0
    ]
    tables = [(path, module) for path, module in modules if isinstance(module, Embedding)]
    owners = {path: [(path, module)] for path, module in tables}
    for path, module in modules:
        if path not in owners:
            tied = (name for name, table in tables if mx.array_equal(table.weight, module.weight))
            owners.setdefault(next(tied, path), []).append((path, module))
    return list(owners.values())


def _tensor_error(name: str, bits: int, original: mx.array, restored: mx.array) -> TensorError:
    original, restored = original.astype(mx.float32), restored.astype(mx.float32)
    finite = mx.isfinite(original) & mx.isfinite(restored)

    def total(values: mx.array) -> float:
        return float(mx.where(finite, mx.abs(values), 0).sum(axis=-1).sum())

    error, magnitude, count = total(restored - original), total(original), int(finite.sum())
    return TensorError(
        name,
        bits,
        mean_error=error / max(count, 1),
        relative_error=error / magnitude if magnitude else 0.0,
        non_finite=original.size - count,
    )
