"""Runs `mx.fast.metal_kernel` kernels on a Linux CPU, and checks them. See docs/simulator.md."""

from tests.metal_sim.coverage import CountingSimulator
from tests.metal_sim.errors import KernelError
from tests.metal_sim.simulator import Simulator
from tests.metal_sim.toolchain import require_simulator

__all__ = ["CountingSimulator", "KernelError", "Simulator", "require_simulator"]
