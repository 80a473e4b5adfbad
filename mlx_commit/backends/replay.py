"""A shapeless ``mx.compile`` gives a kernel new shapes, without the op that would check them."""

from typing import Any

from .contract import Inputs, Kernel

_OWN_SIZE = ("stop_ids", "recent_ids", "suppress_ids")
_ONE_ROW_PER_RUN = ("temperature", "keys", "marks")


def check_replay(kernel: Kernel, inputs: Inputs, settings: Any) -> None:
    """Raise unless the inputs still keep the contract, and so stay within their memory."""
    first = inputs[0].shape
    # Marks and filters were made for the vocabulary that was traced.
    if kernel.inputs[0] == "logits" and first[-1] != settings.vocab:
        raise ValueError(
            f"[{kernel.name}] A shapeless compile cannot change the vocabulary, from "
            f"{settings.vocab} to {first[-1]}. Compile once for each."
        )
    for name, x in zip(kernel.inputs, inputs, strict=True):
        if x is not None and not (x.size and _fits(name, x.shape, first)):
            raise ValueError(
                f"[{kernel.name}] In a shapeless compile, {name} of shape {x.shape} is empty or "
                f"does not fit {kernel.inputs[0]} of shape {first}. Compile without shapeless."
            )


def _fits(name: str, shape: tuple[int, ...], first: tuple[int, ...]) -> bool:
    if name in _OWN_SIZE:
        return True
    if name in _ONE_ROW_PER_RUN:
        return first[0] % shape[0] == 0
    if name == "positions":
        return shape == (1, first[1])
    return shape[: len(first)] == first[: len(shape)]
