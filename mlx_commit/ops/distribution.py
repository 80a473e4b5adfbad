"""Logits with their options, and the launches that prepare those for a kernel."""

from collections.abc import Callable, Mapping
from ctypes import Structure
from dataclasses import dataclass, replace
from typing import Any, Self

import mlx.core as mx

from ..backends.dispatch import dispatch, dispatch_fused
from ..backends.streams import StreamOrDevice
from ..contract import KERNELS
from ..contract.constants import LOGIT_TYPES, Size
from ..contract.logits import FIND_CUTOFF, MARK_TOKENS
from ..contract.logprobs import TOP_TOKENS
from ..contract.schema import Kernel, Operands, Results, fields_of
from .arguments import describe
from .options import FILTERS, OFF, PENALTIES, checked_options

_ADJUSTMENTS = "adjusted", "adjusted_ids", "adjustments"
# An array of penalties may make its row unusable, even with no id to act on.
_ADJUSTING = frozenset(("recent_ids", "generated_ids", "bias_ids", *PENALTIES))
_NAMES = frozenset(
    name
    for kernel in KERNELS.values()
    for name in (*kernel.Operands._fields, *fields_of(kernel.settings), "unfiltered")
)


@dataclass(slots=True)
class Distribution:
    """Numbers and arrays by name. A kernel takes those that it declares as settings or operands.

    Each backend rounds an adjusted logit in its own way, and would lose the token that sits on
    another's cutoff. So whichever finds such a cutoff is the only one that reads it.

    Attributes:
        is_pure: Pure MLX runs every launch.
        pure_cutoff: Finds in pure MLX the cutoff that a fused kernel has found.
    """

    numbers: dict[str, Any]
    arrays: dict[str, mx.array]
    stream: StreamOrDevice
    is_pure: bool = False
    pure_cutoff: Callable[[], mx.array] | None = None

    @classmethod
    def of(
        cls,
        op: str,
        logits: mx.array,
        options: Mapping[str, Any],
        stream: StreamOrDevice,
        *,
        sharded: bool = False,
    ) -> Self:
        """Check the logits and every option. 1-D logits become one batch row."""
        if not isinstance(logits, mx.array) or logits.dtype not in LOGIT_TYPES:
            raise ValueError(
                f"[{op}] logits must be an mx.array of bfloat16, float16 or float32, "
                f"not {describe(logits)}."
            )
        if logits.ndim == 0 or logits.shape[-1] == 0:
            raise ValueError(
                f"[{op}] logits must have shape [..., vocab >= 1], not {logits.shape}."
            )
        if logits.ndim == 1:
            logits = mx.expand_dims(logits, 0, stream=stream)
        numbers, arrays = checked_options(op, options, logits.shape, stream, sharded)
        return cls(numbers, {"logits": logits, **arrays}, stream)

    @property
    def logits(self) -> mx.array:
        return self.arrays["logits"]

    def __getitem__(self, name: str) -> Any:
        """The array of this name, or else the number, or else None."""
        return self.arrays[name] if name in self.arrays else self.numbers.get(name)

    def is_on(self, name: str) -> bool:
        """Whether a filter or a penalty may have an effect."""
        return name in self.arrays or self.numbers[name] != OFF[name]

    @property
    def adjusts(self) -> bool:
        """Whether it has a bias or a penalty."""
        return not _ADJUSTING.isdisjoint(self.arrays)

    def changed(self, **values: Any) -> Self:
        """A copy with these numbers and arrays. None takes an array away."""
        numbers, arrays = self.numbers.copy(), self.arrays.copy()
        for name, value in values.items():
            if name not in _NAMES:
                raise TypeError(f"No kernel has an operand or a setting named {name!r}.")
            if isinstance(value, mx.array):
                arrays[name] = value
            else:
                numbers[name] = value
                arrays.pop(name, None)
        pure_cutoff = None if "cutoff" in values else self.pure_cutoff
        return type(self)(numbers, arrays, self.stream, self.is_pure, pure_cutoff)

    def launch(self, kernel: Kernel, fused: bool = True, **values: Any) -> Results:
        given = self.changed(**values) if values else self
        found = given.launch_fused(kernel) if fused else None
        return found or dispatch(kernel, *given.in_pure_mlx()._call(kernel), self.stream, False)

    def launch_fused(self, kernel: Kernel) -> Results | None:
        """None if only pure MLX can run it."""
        return None if self.is_pure else dispatch_fused(kernel, *self._call(kernel), self.stream)

    def in_pure_mlx(self) -> Self:
        own = self if self.pure_cutoff is None else self.changed(cutoff=self.pure_cutoff())
        return type(self)(own.numbers, own.arrays, self.stream, is_pure=True)

    def _call(self, kernel: Kernel) -> tuple[Operands, Structure]:
        operands = kernel.Operands(*map(self.arrays.get, kernel.Operands._fields))
        return operands, kernel.settings(*map(self.numbers.__getitem__, fields_of(kernel.settings)))

    def edited(self) -> Self:
        """With the masks and adjustments that the lists of ids stand for."""
        names = ["suppressed"] if "suppress_ids" in self.arrays else []
        if self.adjusts:
            names += _ADJUSTMENTS
        if not names or not self.logits.size:
            return self
        marks = self.launch(MARK_TOKENS)
        return self.changed(**{name: getattr(marks, name) for name in names})

    def cut(self) -> Self:
        """With the cutoff of the filters. The edits come first."""
        if not any(map(self.is_on, FILTERS)):
            return self
        fused = self.launch_fused(FIND_CUTOFF)
        found = fused or self.launch(FIND_CUTOFF, False)
        all_valid = self.arrays.keys().isdisjoint(FILTERS)
        return self.changed(
            min_p=0.0, cutoff=found.least_kept, unfiltered=None if all_valid else found.unfiltered
        ).with_origin(fused is not None, lambda: self.launch(FIND_CUTOFF, False).least_kept)

    def with_origin(self, is_fused: bool, pure_cutoff: Callable[[], mx.array]) -> Self:
        """Note which backend has found the cutoff, if that matters."""
        if not self.adjusts:
            return self
        return replace(self, pure_cutoff=pure_cutoff) if is_fused else replace(self, is_pure=True)

    def under_top_k(self) -> Self:
        """Promise that every row with a top_p has a top_k, which spares a GPU a wide search."""
        return self.changed(top_k=1).changed(top_k=self["top_k"])  # An array outranks the number.

    def filtered(self) -> Self:
        return self.edited().cut()

    def ready(self) -> Self:
        """As `filtered`, except that min_p alone is left to the kernel, which spares a launch."""
        return self.filtered() if self.is_on("top_k") or self.is_on("top_p") else self.edited()

    def leaders(self, count: int) -> Results:
        """The results of `top_tokens`."""
        return self.launch(TOP_TOKENS, 0 < count <= Size.MOST_TOP_TOKENS, count=count)

    def unfiltered(self) -> Self:
        """Without the cutoff again, except that a row with a bad filter stays unusable."""
        return self.changed(cutoff=self["unfiltered"])


def shaped_like(logits: mx.array, result: mx.array, stream: StreamOrDevice) -> mx.array:
    """Take away the batch axis that 1-D logits were given."""
    return result.squeeze(0, stream=stream) if logits.ndim == 1 else result
