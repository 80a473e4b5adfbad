"""Every way that an op can be run here, with a watch for work that the fallback takes over."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import pytest

import mlx_commit
from mlx_commit.backends import choice, cpu, dispatch, fallback
from mlx_commit.integrations.patching import payoff
from tests.gpu.simulated import STRICT, simulated_metal
from tests.native import served

USUAL_KINDS = "fallback", "native", "simulated", "gpu"
# For what the eager path does in its own way: reading memory, streams and threads.
with_eager = pytest.mark.only_on(*USUAL_KINDS, "eager")
# Each mode of the simulator is another build. A type changes what overflows, but not what races.
about_types = pytest.mark.modes("sanitize")
# One launch on many like rows. The other tests put the same code under the slower sanitizers.
many_draws = pytest.mark.modes("race")


def labels_by_kind(every_build=False):
    """The native kind is the widest instruction set, or all of them with `every_build`."""
    # A missing native build still gets a label, so that its tests fail instead of vanishing.
    instruction_sets = cpu.instruction_sets() or ["missing"]
    return {
        "fallback": ["fallback"],
        "native": [f"cpu-{name}" for name in instruction_sets[: None if every_build else 1]],
        "eager": ["cpu-eager"],
        "served": [f"cpu-served-{build}" for build in served.BUILDS],
        "simulated": ["metal-sim"],
        "gpu": [name for name in ("metal", "cuda") if getattr(mx, name).is_available()],
    }


@dataclass
class Running:
    label: str
    launches: list[str] = field(default_factory=list)  # the kernels dispatched so far
    _may_fall_back: bool = False

    @property
    def name(self):
        return self.label.partition("-")[0]

    @property
    def fused(self):
        return self.name != "fallback"

    @property
    def simulated(self):
        return self.label == "metal-sim"

    @property
    def emulated(self):
        """Far slower than the kernels themselves, so a test of frequencies takes fewer draws."""
        return self.simulated or self.label.startswith("cpu-served")

    @property
    def eager(self):
        return self.label.startswith(("cpu-eager", "cpu-served"))

    @contextmanager
    def rare_form(self, is_rare=True):
        """Let the fallback serve the calls inside."""
        with mock.patch.object(self, "_may_fall_back", is_rare):
            yield

    def traced(self):
        """For calls under compile, vmap or grad, which the eager path leaves to the fallback."""
        return self.rare_form(self.eager)

    def fall_back(self, kernel, operands, *arguments):
        if (
            self.name != "cpu" and payoff.on_trial.get() is not None
        ):  # Beside a GPU, `patch` tries its hooks there.
            return fallback.launch(kernel, operands, *arguments)
        if self.fused and not kernel.is_empty(operands) and not self._may_fall_back:
            pytest.fail(f"The fallback served {kernel.name} in place of {self.label}.")
        self.launches.append(kernel.name)
        return fallback.launch(kernel, operands, *arguments)

    def counting(self, launch):
        def counted(kernel, *arguments):
            outputs = launch(kernel, *arguments)
            if outputs is not None:
                self.launches.append(kernel.name)
            return outputs

        return counted


@contextmanager
def running(label, modes=STRICT):
    state = Running(label)
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(mx.stream(mx.gpu if label in ("metal", "cuda") else mx.cpu))
        if state.simulated:
            enter(simulated_metal(modes))
        elif label.startswith("cpu-served"):
            backend = served.served_backend(label.removeprefix("cpu-served-"))
            enter(mock.patch.dict(choice.BACKENDS, cpu=backend))
        elif state.eager:
            enter(mock.patch.dict(choice.BACKENDS, cpu=cpu.CpuBackend(lazy=False)))
        enter(mlx_commit.use_backend(state.name))
        if state.name == "cpu" and not state.eager:
            enter(cpu.use_instruction_set(label.removeprefix("cpu-")))
        if state.fused:
            fused = choice.BACKENDS[state.name]
            enter(mock.patch.object(fused, "launch", state.counting(fused.launch)))
        # Only dispatch is watched: gradient rules and first-use checks call the fallback by right.
        enter(mock.patch.object(dispatch, "fallback", SimpleNamespace(launch=state.fall_back)))
        yield state
