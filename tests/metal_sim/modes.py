"""The ways in which a kernel can be built and run."""

from dataclasses import dataclass

from tests.metal_sim.toolchain import ROOT, build, with_prelude

_KERNEL_FLAGS = (
    *("-std=c++17", "-D__METAL__", "-fPIC", "-march=native", "-fno-exceptions", "-fno-rtti"),
    *("-fno-strict-aliasing", "-fno-threadsafe-statics", "-ffp-contract=off", "-fno-math-errno"),
    "-w",  # Warnings are the lint's job.
)
_SANITIZERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")


@dataclass(frozen=True)
class Mode:
    name: str
    kernel_flags: tuple[str, ...]
    poison: int
    reversed: bool = False
    detects_races: bool = False
    worker_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ("-nostdlib",)

    def build_kernel(self, text, *flags):
        """A shared library of the translated kernel."""
        arguments = with_prelude("c++", (*_KERNEL_FLAGS, *self.kernel_flags))
        return build(
            f"{self.name}.so", "-shared", *self.link_flags, *arguments, *flags, source=text
        )

    def build_worker(self):
        """The program that loads such libraries. Its own code is never instrumented."""
        objects = [
            build(f"{path.stem}.o", "-std=c++20", "-O2", "-c", path)
            for path in sorted((ROOT / "runtime").glob("*.cpp"))
        ]
        return build("worker", "-rdynamic", *self.worker_flags, *objects)


MODES = {
    mode.name: mode
    for mode in (
        Mode(
            "sanitize",
            (
                *("-O0", "-gline-tables-only", "-ftrivial-auto-var-init=pattern"),
                *(*_SANITIZERS, "-fsanitize-address-use-after-return=never"),
            ),
            poison=0xFF,
            worker_flags=_SANITIZERS,
        ),
        Mode(
            "race",
            (
                *("-O1", "-ftrivial-auto-var-init=zero", "-fsanitize=thread"),
                *("-fno-sanitize-link-runtime", "-fno-sanitize-thread-func-entry-exit"),
            ),
            poison=0x7F,
            reversed=True,
            detects_races=True,
        ),
        Mode("fast", ("-O0",), poison=0xA5),  # Most kernels take longer to build than to run.
    )
}
