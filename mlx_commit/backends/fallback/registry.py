"""Which function stands for which kernel."""

from collections.abc import Callable
from typing import Any, TypeVar

from ...contract.schema import Kernel

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

DEFINITIONS: dict[Kernel, Any] = {}
DESCRIPTIONS: dict[Kernel, Any] = {}


def defines(kernel: Kernel) -> Callable[[Decorated], Decorated]:
    """Marks the function that says what a kernel computes."""
    return lambda function: DEFINITIONS.setdefault(kernel, function)


def describes(kernel: Kernel) -> Callable[[Decorated], Decorated]:
    """For a kernel that may choose other tokens than the fallback would.

    The function takes that kernel's results as well, and gives the outputs for those tokens.
    """
    return lambda function: DESCRIPTIONS.setdefault(kernel, function)
