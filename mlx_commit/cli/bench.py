"""Time the ops on this machine against plain MLX, or a model with and without the patch.

Each op's answer is checked first. On a GPU it also compares threadgroup sizes.

With --seconds N, each input is halved until a call fits in N seconds, and each side is timed for
about that long. Rows name the size that was timed. If the run still falls behind, it stops and
lists the rows that it left out.
"""

from __future__ import annotations

import argparse
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import mlx.core as mx

from mlx_commit import active_backend, available_backends
from mlx_commit.benchmark import machine
from mlx_commit.cli import bench_report, doctor, options, report
from mlx_commit.cli.bench_report import Findings
from mlx_commit.cli.outputs import check_output
from mlx_commit.cli.terminal import note

if TYPE_CHECKING:
    from mlx_commit.benchmark.survey import Measurement

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
_DEFAULT_SECONDS = 0.3
_DEFAULT_TOKENS = 128
_DEFAULT_PROMPT = "Write a long story about a lighthouse keeper."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        help="metal, cuda, cpu or fallback; plain MLX runs on its device (default: the active one)",
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run the rows whose name contains this"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        metavar="N",
        help="about how long to time each contender in a row, halving the input if need be; a run "
        "may take N a contender, 2N a row and 10 more. With --model it shortens the text "
        f"(default: {_DEFAULT_SECONDS}, at full size)",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print one JSON object instead")
    output.add_argument(
        "--markdown",
        action="store_true",
        help="print a report to share, with the chip and the self-checks; a failed one gives "
        "status 1",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help=f"draw the times ({', '.join(_IMAGE_SUFFIXES)})"
    )
    work = parser.add_argument_group("in place of the ops").add_mutually_exclusive_group()
    work.add_argument(
        "--model",
        metavar="NAME",
        help="generate with this hub name or folder through its host, patched and unpatched: "
        "greedy and at temperature 0.8 with top_p 0.9, alone and in a batch of eight; in mlx-lm, "
        "also an edit and a chat with drafts",
    )
    work.add_argument(
        "--whole-step",
        action="store_true",
        help="time a DiffusionGemma step with random weights, which takes about 4 GB of memory",
    )
    model = parser.add_argument_group("with --model")
    model.add_argument(
        "--draft-model", metavar="NAME", help="also time speculative decoding with this drafter"
    )
    model.add_argument("--prompt", metavar="TEXT", help="default: a request for a story")
    model.add_argument(
        "--max-tokens", type=options.positive_int, metavar="N", help=f"default: {_DEFAULT_TOKENS}"
    )
    options.add_trust_argument(parser)


def run(args: argparse.Namespace) -> int:
    backend = args.backend or active_backend()
    _check(args, backend)

    from mlx_commit.benchmark import timing

    checks = doctor.examine()["self_checks"] if args.markdown else {}

    def show(findings: Findings) -> None:
        if args.json:
            report.print_json({**machine.describe(), "backend": backend, **findings.record})
        elif args.markdown:
            checked = bench_report.of_self_checks(checks)
            bench_report.print_markdown([_title(backend), *checked, *findings.blocks])
        else:
            bench_report.print_text([_title(backend), *findings.blocks])

    faults = [kernel for results in checks.values() for kernel, fault in results.items() if fault]
    with timing.on_backend(backend):
        if args.model is not None:
            show(_time_model(args))
        elif args.whole_step:
            show(_time_whole_step())
        else:
            faults += _time_ops(args, backend, show)
    if faults:
        note(f"These answers differ from the baseline's; please report it: {'; '.join(faults)}")
    return 1 if faults else 0


def _time_ops(
    args: argparse.Namespace, backend: str, show: Callable[[Findings], None]
) -> list[str]:
    """Returns the rows whose answer is wrong."""
    from mlx_commit.benchmark import survey, timing

    if args.plot:
        from mlx_commit.benchmark.plot import plot_times

    workloads = dict(enumerate(survey.workloads()))
    chosen = [place for place, work in workloads.items() if args.only.lower() in str(work).lower()]
    if not chosen:
        names = "; ".join(dict.fromkeys(work.name for work in workloads.values()))
        raise ValueError(f"no row's name contains {args.only!r}. The names are: {names}")
    seconds = args.seconds or _DEFAULT_SECONDS
    limit = survey.time_limit(len(chosen), backend, seconds) if args.seconds else math.inf
    deadline = time.monotonic() + limit
    bandwidth, method = timing.bandwidth(seconds)
    floor = timing.median_seconds({"op": timing.trivial_op()}, seconds)["op"]
    floors = {"bytes_per_second": bandwidth, "method": method, "op_seconds": floor}
    rows: list[Measurement] = []
    skipped: list[str] = []
    try:
        for number, place in enumerate(chosen, 1):
            if rows and time.monotonic() > deadline:
                skipped.append(str(workloads[place]))
                continue
            work = survey.fitted(place, seconds) if args.seconds else workloads[place]
            _progress(f"[{number}/{len(chosen)}] {work}")
            rows.append(survey.measure(work, backend, seconds))
            mx.clear_cache()
    finally:
        # After an error or Ctrl-C, the finished rows are still worth having.
        if rows:
            show(bench_report.of_ops(rows, skipped, floors))
    if args.plot:
        plot_times(rows, _title(backend), args.plot)
    return [row.label for row in rows if not row.agrees]


def _time_model(args: argparse.Namespace) -> Findings:
    from mlx_commit.benchmark import generation

    prompt = args.prompt or _DEFAULT_PROMPT
    ways = generation.load(
        args.model, prompt, drafter=args.draft_model, trust_remote_code=args.trust_remote_code
    )
    speeds = {}
    for way, host in ways.items():
        _progress(f"Generating through {host.name}, patched and unpatched: {way}")
        speeds[way] = generation.measure(host, args.max_tokens or _DEFAULT_TOKENS, args.seconds)
    sampling = f"temperature {generation.TEMPERATURE} with top_p {generation.TOP_P}"
    if "batch" in ways:
        sampling += f". A batch holds {generation.BATCH} requests; in mlx-lm, with mixed settings"
    if "edit" in ways:
        sampling += ". In the edit and the chat, the patch drafts from the prompt"
    return bench_report.of_model(args.model, ways["alone"].name, speeds, sampling)


def _time_whole_step() -> Findings:
    from mlx_commit.benchmark import whole_step

    shape = whole_step.CANVAS, whole_step.WIDTH, whole_step.VOCAB
    _progress("Building the model, and taking steps patched and unpatched")
    model = whole_step.build_model(*shape)
    # On a CPU a step takes seconds. On a GPU the median leaves out the one that compiles kernels.
    steps = 5 if mx.default_device().type == mx.gpu else 1
    return bench_report.of_whole_step(shape, whole_step.measure(model, steps=steps))


def _title(backend: str) -> str:
    return f"{machine.summary()}; {backend} backend"


def _progress(message: str) -> None:
    if sys.stderr.isatty():
        note(message)


def _check(args: argparse.Namespace, backend: str) -> None:
    if backend not in available_backends():
        raise ValueError(
            f"the backend {backend!r} cannot run here; choose from "
            f"{', '.join(available_backends())}, or see `mlx-commit doctor`"
        )
    if args.seconds is not None and not 0 < args.seconds < math.inf:
        raise ValueError(f"--seconds must be a positive number, not {args.seconds}")
    if (args.only or args.plot) and (args.model is not None or args.whole_step):
        raise ValueError("--only and --plot are for the ops; leave out --model and --whole-step")
    if args.model is None and (args.prompt is not None or args.max_tokens or args.draft_model):
        raise ValueError("--draft-model, --prompt and --max-tokens need --model")
    if args.prompt is not None and not args.prompt.strip():
        raise ValueError("--prompt is empty; give a text, or leave the flag out")
    if args.whole_step and args.seconds:
        raise ValueError("--whole-step has one size, which --seconds cannot shorten; leave it out")
    if args.plot:
        check_output(args.plot)
        if args.plot.suffix.lower() not in _IMAGE_SUFFIXES:
            raise ValueError(f"--plot {args.plot} must end in one of {', '.join(_IMAGE_SUFFIXES)}")
