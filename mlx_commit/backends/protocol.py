"""What a fused backend offers."""

from ctypes import Structure
from typing import Protocol

import mlx.core as mx

from ..contract.schema import Kernel, Operands, Results
from .streams import StreamOrDevice


class Backend(Protocol):
    """A fused implementation of every kernel."""

    device: mx.DeviceType

    def unavailable(self) -> str | None:
        """Why the backend cannot run here, or None if it can."""

    def launch(
        self,
        kernel: Kernel,
        operands: Operands,
        settings: Structure,
        stream: StreamOrDevice,
        forced: bool,
    ) -> Results | None:
        """The kernel's results, or None to leave this call to the fallback."""
