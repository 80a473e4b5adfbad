"""Forward passes that are shared between decodes of one prompt."""

from collections.abc import Callable, Hashable
from typing import Any

import mlx.core as mx

from mlx_commit.decoding import CanvasModel, CanvasRow

MAX_MEMO_BYTES = 2 << 30


class PassMemo:
    """Remembers a model's outputs. Once full it keeps the early ones, which are shared most."""

    def __init__(self, max_bytes: int = MAX_MEMO_BYTES) -> None:
        self.computed = 0
        self._room = max_bytes
        self._outputs: dict[Hashable, Any] = {}

    def wrap(self, model: Callable[..., mx.array]) -> Callable[..., mx.array]:
        """A causal or masked model, whose output depends on its arguments alone."""
        return lambda *arguments: self._recall(arguments, lambda: model(*arguments))

    def wrap_canvas(self, model: CanvasModel) -> CanvasModel:
        """A canvas model for one decode. Through its state, a pass depends on all before it."""
        history: list[tuple[CanvasRow, ...]] = []
        started = False

        def call(rows: tuple[CanvasRow, ...], state: mx.array | None) -> Any:
            history.append(rows)
            return self._recall(tuple(history), lambda: compute(rows, state))

        def compute(rows: tuple[CanvasRow, ...], state: mx.array | None) -> Any:
            nonlocal started
            if not started and len(history) > 1:
                # This opens the model's cache. Its logits are lazy, and never computed.
                model(history[0], None)
            started = True
            return model(rows, state)

        return call

    def _recall(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key in self._outputs:
            return self._outputs[key]
        output = compute()
        self.computed += 1
        arrays = output if isinstance(output, tuple) else (output,)
        nbytes = sum(array.nbytes for array in arrays if array is not None)
        if nbytes <= self._room:
            self._outputs[key] = output
            self._room -= nbytes
        return output
