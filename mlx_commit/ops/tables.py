"""An embedding table `[vocab, dim]`, from an array or an MLX layer, quantised or not."""

from typing import Any, NamedTuple, Self

import mlx.core as mx

from ..backends.dispatch import dispatch
from ..backends.streams import StreamOrDevice
from ..contract.constants import LOGIT_TYPES
from ..contract.embedding import SUM_QUANTIZED_ROWS, SUM_ROWS, Packing
from ..contract.schema import Results
from .arguments import describe


class Table(NamedTuple):
    weight: mx.array
    # The keywords of `mx.quantized_matmul`, or none.
    quantization: dict[str, Any]

    @classmethod
    def of(cls, op: str, table: Any, vocab: int) -> Self:
        weight = table if isinstance(table, mx.array) else getattr(table, "weight", table)
        quantization = {}
        if hasattr(table, "scales"):
            names = "scales", "biases", "group_size", "bits", "mode"
            quantization = {name: getattr(table, name, None) for name in names}
        types = (mx.uint32,) if quantization else LOGIT_TYPES
        if not isinstance(weight, mx.array) or weight.ndim != 2 or weight.dtype not in types:
            raise ValueError(
                f"[{op}] table must be a float array [vocab, dim], or an MLX embedding or linear "
                f"layer, not {describe(weight)}."
            )
        if len(weight) != vocab:
            raise ValueError(
                f"[{op}] table has {len(weight)} rows, but the logits have {vocab} tokens."
            )
        return cls(weight, quantization)

    @property
    def dtype(self) -> mx.Dtype:
        """The type of a row, once dequantised."""
        if not self.quantization:
            return self.weight.dtype
        # Lazy, so this only asks MLX, whose default type differs from mode to mode.
        return mx.dequantize(self.weight, **self.quantization).dtype

    @property
    def has_fused_rows(self) -> bool:
        packing = self.quantization.get("mode"), self.quantization.get("bits")
        return self.weight.size > 0 and packing in ((None, None), ("affine", 4), ("affine", 8))

    def product(self, probabilities: mx.array, stream: StreamOrDevice) -> mx.array:
        if not self.quantization:
            return mx.matmul(probabilities, self.weight, stream=stream)
        return mx.quantized_matmul(
            probabilities, self.weight, transpose=False, stream=stream, **self.quantization
        )

    def sum_of_rows(self, picks: Results, stream: StreamOrDevice) -> mx.array:
        """In float32."""
        given, packing = self.quantization, Packing()
        operands = SUM_ROWS.Operands(table=self.weight, **picks._asdict())
        kernel = SUM_QUANTIZED_ROWS if given else SUM_ROWS
        if given:
            operands = kernel.Operands(*operands, scales=given["scales"], biases=given["biases"])
            packing = Packing(given["bits"], given["group_size"])
        sums: mx.array = dispatch(kernel, operands, packing, stream).sums
        return sums
