"""What `mlx-commit bench` found, for a terminal, for JSON and for Markdown."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mlx_commit.cli.tables import print_table
from mlx_commit.cli.terminal import printable

if TYPE_CHECKING:
    from mlx_commit.benchmark.generation import Speed
    from mlx_commit.benchmark.survey import Measurement
    from mlx_commit.benchmark.whole_step import WholeStep

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~#@$]")


class Grid(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]


class Findings(NamedTuple):
    """The same results twice: as JSON's keys, and as sentences and tables."""

    record: dict[str, Any]
    blocks: list[str | Grid]


def print_text(blocks: Sequence[str | Grid]) -> None:
    for block in blocks:
        if isinstance(block, Grid):
            print_table(*block)
        else:
            print(printable(block), end="\n\n")


def print_markdown(blocks: Sequence[str | Grid]) -> None:
    print("### mlx-commit bench", end="\n\n")
    for block in blocks:
        lines = _markdown_table(block) if isinstance(block, Grid) else [_escaped(block)]
        print(*lines, sep="\n", end="\n\n")


def _markdown_table(table: Grid) -> Iterator[str]:
    rule = ["---", *["---:"] * (len(table.headings) - 1)]
    for row in (table.headings, rule, *table.rows):
        yield f"| {' | '.join(_escaped(str(cell)) for cell in row)} |"


def _escaped(text: str) -> str:
    """An underscore inside a word is left alone, as Markdown leaves it."""
    text = printable(" ".join(text.split()))
    return re.sub(r"(?<=[^\W_])\\_(?=[^\W_])", "_", _MARKUP.sub(r"\\\g<0>", text))


def of_self_checks(checks: Mapping[str, Mapping[str, str | None]]) -> list[str | Grid]:
    rows = [
        [backend, f"{sum(not fault for fault in results.values())} of {len(results)}"]
        for backend, results in checks.items()
    ]
    faults = [
        f"FAILED on {backend}, {kernel}: {fault}"
        for backend, results in checks.items()
        for kernel, fault in results.items()
        if fault
    ]
    return (
        [Grid(["self-checks", "kernels that pass"], rows), *faults]
        if rows
        else ["No self-check can run."]
    )


def of_ops(
    rows: Sequence[Measurement], skipped: Sequence[str], floors: Mapping[str, Any]
) -> Findings:
    bandwidth = floors["bytes_per_second"]
    results = [
        {
            **dataclasses.asdict(row),
            "ratio_to_eager": row.eager_seconds / row.seconds,
            "ratio_to_compiled": row.compiled_seconds / row.seconds,
            "share_of_bandwidth": row.bytes_per_second and row.bytes_per_second / bandwidth,
        }
        for row in rows
    ]
    times = Grid(
        ["work", "time", "vs eager", "vs compiled", "GB/s", "of bandwidth", "peak", "eager peak"],
        [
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
        ],
    )
    blocks: list[str | Grid] = [
        f"One trivial op takes {_time(floors['op_seconds'])}. "
        f"Bandwidth is {bandwidth / 1e9:.1f} GB/s, from {floors['method']}.",
        times,
    ]
    if sizes := rows[0].threadgroup_seconds:
        by_size = [[row.label, *_times_and_best(row.threadgroup_seconds)] for row in rows]
        blocks.append(Grid(["threads per group", *map(str, sizes), "best"], by_size))
    if skipped:
        blocks.append(f"Out of time, which a larger --seconds gives: {'; '.join(skipped)}")
    return Findings({"floors": floors, "results": results, "skipped": skipped}, blocks)


def _times_and_best(seconds: Mapping[int, float]) -> list[object]:
    return [*map(_time, seconds.values()), min(seconds, key=lambda size: seconds[size])]


def of_model(
    name: str, host: str, speeds: Mapping[str, Sequence[Speed]], sampling: str
) -> Findings:
    """`speeds` has those of each way to run the model."""
    rows = [(way, row) for way, each in speeds.items() for row in each]
    unpatched = {(way, x.sampled): x.tokens_per_second for way, x in rows if x.side == "unpatched"}
    table = Grid(
        ["decode", "tokens", "tokens/s", "spread", "vs unpatched", "peak", "same text"],
        [
            [
                f"{'sampled' if row.sampled else 'greedy'}, {row.side}"
                + ("" if way == "alone" else f", {way}"),
                row.tokens,
                f"{row.tokens_per_second:.1f}",
                "" if row.spread is None else f"{row.spread:.0%}",
                f"{row.tokens_per_second / base:.2f}x"
                if (base := unpatched[way, row.sampled])
                else "",
                _size(row.peak_bytes),
                {None: "", True: "yes", False: "no"}[row.agrees],
            ]
            for way, row in rows
        ],
    )
    results = {way: [dataclasses.asdict(row) for row in each] for way, each in speeds.items()}
    record = {"name": name, "host": host, "results": results.pop("alone"), **results}
    noise = "The spread is the range of a row's runs. A gain within it may be noise."
    title = f"{name} through {host}. Sampled is {sampling}."
    return Findings({"model": record}, [title, table, noise])


def of_whole_step(shape: Sequence[int], step: WholeStep) -> Findings:
    results = [
        {
            "side": side,
            "seconds": cost.seconds,
            "ratio_to_head": cost.seconds / step.head_seconds,
            "peak_bytes": cost.peak_bytes,
            "share_of_host_tokens": step.agreement(side),
        }
        for side, cost in step.sides.items()
    ]
    table = Grid(
        ["step", "time", "over the head", "peak", "the host's tokens"],
        [
            [
                "unpatched" if side == "host" else f"patched, {side}",
                _time(cost.seconds),
                f"{cost.seconds / step.head_seconds:.2f}x",
                _size(cost.peak_bytes),
                f"{step.agreement(side):.0%}",
            ]
            for side, cost in step.sides.items()
        ],
    )
    title = (
        f"A DiffusionGemma step with random weights, {' x '.join(map(str, shape))}, at an entropy "
        f"of {step.entropy:.1f} nats. The head's matmul takes {_time(step.head_seconds)}."
    )
    record = {"shape": shape, "head_seconds": step.head_seconds, "entropy": step.entropy}
    return Findings({"whole_step": {**record, "results": results}}, [title, table])


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
