"""Time the ops on this machine against plain MLX, eager and compiled.

Each answer is checked first. On a GPU it also compares threadgroup sizes.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import mlx.core as mx

from mlx_commit import active_backend, available_backends
from mlx_commit.cli import options, report
from mlx_commit.cli.tables import print_table
from mlx_commit.cli.terminal import note

if TYPE_CHECKING:
    from mlx_commit.benchmark.survey import Measurement

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help="metal, cuda, cpu or fallback (default: the active one)")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run the rows whose name contains this"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=0.3,
        metavar="N",
        help="about how long to time each contender in a row (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help=f"draw the times ({', '.join(_IMAGE_SUFFIXES)})"
    )


def run(args: argparse.Namespace) -> int:
    backend = args.backend or active_backend()
    _check(args, backend)

    from mlx_commit.benchmark import machine, survey, timing

    if args.plot:
        from mlx_commit.benchmark.plot import plot_times

    with timing.on_backend(backend):
        chosen = [work for work in survey.workloads() if args.only.lower() in str(work).lower()]
        if not chosen:
            names = "; ".join(dict.fromkeys(work.name for work in survey.workloads()))
            raise ValueError(f"no row's name contains {args.only!r}. The names are: {names}")
        facts, title = machine.describe(), f"{machine.summary()}; {backend} backend"
        bandwidth, method = timing.bandwidth(args.seconds)
        floor = timing.median_seconds({"op": timing.trivial_op()}, args.seconds)["op"]
        rows: list[Measurement] = []
        try:
            for number, work in enumerate(chosen, 1):
                if sys.stderr.isatty():
                    note(f"[{number}/{len(chosen)}] {work}")
                rows.append(survey.measure(work, backend, args.seconds))
                mx.clear_cache()
        finally:
            # After an error or Ctrl-C, the finished rows are still worth having.
            if rows and args.json:
                floors = {"bytes_per_second": bandwidth, "method": method, "op_seconds": floor}
                results = [_record(row, bandwidth) for row in rows]
                report.print_json(
                    {**facts, "backend": backend, "floors": floors, "results": results}
                )
            elif rows:
                print(title)
                print(f"One trivial op takes {_time(floor)}.", end=" ")
                print(f"Bandwidth is {bandwidth / 1e9:.1f} GB/s, from {method}.\n")
                _print_tables(rows, bandwidth)

    if args.plot:
        plot_times(rows, title, args.plot)
    if wrong := [row.label for row in rows if not row.agrees]:
        note(f"These answers differ from the baseline's; please report it: {'; '.join(wrong)}")
    return 1 if wrong else 0


def _check(args: argparse.Namespace, backend: str) -> None:
    if backend not in available_backends():
        raise ValueError(
            f"the backend {backend!r} cannot run here; choose from "
            f"{', '.join(available_backends())}, or see `mlx-commit doctor`"
        )
    if not 0 < args.seconds < math.inf:
        raise ValueError(f"--seconds must be a positive number, not {args.seconds}")
    if args.plot:
        options.check_writable(args.plot)
        if args.plot.suffix.lower() not in _IMAGE_SUFFIXES:
            raise ValueError(f"--plot {args.plot} must end in one of {', '.join(_IMAGE_SUFFIXES)}")


def _record(row: Measurement, bandwidth: float) -> dict[str, object]:
    return {
        **dataclasses.asdict(row),
        "ratio_to_eager": row.eager_seconds / row.seconds,
        "ratio_to_compiled": row.compiled_seconds / row.seconds,
        "share_of_bandwidth": row.bytes_per_second and row.bytes_per_second / bandwidth,
    }


def _print_tables(rows: Sequence[Measurement], bandwidth: float) -> None:
    print_table(
        ["work", "time", "vs eager", "vs compiled", "GB/s", "of bandwidth", "peak", "eager peak"],
        (
            [
                row.label if row.agrees else f"{row.label} (WRONG)",
                _time(row.seconds),
                f"{row.eager_seconds / row.seconds:.1f}x",
                f"{row.compiled_seconds / row.seconds:.1f}x",
                f"{row.bytes_per_second / 1e9:.1f}" if row.bytes_per_second else "",
                f"{row.bytes_per_second / bandwidth:.0%}" if row.bytes_per_second else "",
                _size(row.peak_bytes),
                _size(row.eager_peak_bytes),
            ]
            for row in rows
        ),
    )
    if sizes := rows[0].threadgroup_seconds:
        print_table(
            ["threads per group", *map(str, sizes), "best"],
            (
                [row.label, *map(_time, times.values()), min(times, key=times.__getitem__)]
                for row in rows
                for times in [row.threadgroup_seconds]
            ),
        )


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
