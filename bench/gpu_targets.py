"""Times the GPU backend against its targets: python -m bench.gpu_targets [SECTION ...]

The exit status is 1 if an answer is wrong or a target is missed. With --dry-run, tiny inputs go
through the same steps on whatever backend is active, which checks this script and measures nothing.
"""

import argparse
import sys

import mlx.core as mx

import mlx_commit
from bench import gpu_loops, gpu_ops, gpu_vocabulary
from mlx_commit.backends.choice import BACKENDS
from mlx_commit.benchmark import machine
from mlx_commit.benchmark.timing import median_seconds

SECTIONS = {
    "statistics": gpu_ops.time_statistics,
    "steps": gpu_ops.time_steps,
    "narrow": gpu_ops.time_narrow_launches,
    "fallback": gpu_ops.time_fallback,
    "vocabulary": gpu_vocabulary.time_ops,
    "whole-step": gpu_vocabulary.time_whole_step,
    "loops": gpu_loops.time_loops,
}


class Run:
    """How large and how long to measure, and what has gone wrong so far."""

    def __init__(self, backend, is_dry):
        self.backend = backend
        self.is_dry = is_dry
        self.seconds = 0.001 if is_dry else 1.0
        self.has_failed = False

    def shape(self, rows, vocab):
        return (min(rows, 8), vocab // 256) if self.is_dry else (rows, vocab)

    def time(self, call):
        return median_seconds({"call": call}, self.seconds)["call"]

    def ratio(self, call, other):
        seconds = median_seconds({"call": call, "other": other}, self.seconds)
        return seconds["call"] / seconds["other"]

    def checked_calls(self, workload, data):
        calls = workload.calls(data)
        self.check(str(workload), workload.agree(calls["ours"](), calls["eager"]()))
        return calls

    def check(self, title, is_right):
        """A wrong answer fails the run but does not end it: there may be no second visit."""
        if not is_right:
            self.has_failed = True
            print(f"{title}: WRONG ANSWER, so its times mean nothing", flush=True)

    def report(self, title, measured, *, at_least=None, at_most=None):
        target, met = "", True
        if at_least is not None:
            target, met = f">= {at_least}", measured >= at_least
        elif at_most is not None:
            target, met = f"<= {at_most}", measured <= at_most
        self.has_failed |= not (met or self.is_dry)
        verdict = "dry run" if self.is_dry else "MISSED" if not met else target and "met"
        print(f"{title:<90} {measured:9.2f}  {target:<8} {verdict}".rstrip(), flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--dry-run", action="store_true")
    args = parser.parse_args(argv)
    if unknown := [section for section in args.sections if section not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    name = mlx_commit.active_backend()
    if name not in gpu_ops.DIALECTS and not args.dry_run:
        parser.error(f"the active backend is {name}, not a GPU. Run `mlx-commit doctor`.")
    print(f"{machine.summary()}; backend {name}")
    run = Run(BACKENDS.get(name), args.dry_run)
    # Forced, so that a kernel which fails its check raises, and the fallback is not timed instead.
    with mlx_commit.use_backend(name):
        for section in args.sections or SECTIONS:
            SECTIONS[section](run)
            mx.clear_cache()
    return int(run.has_failed)


if __name__ == "__main__":
    sys.exit(main())
