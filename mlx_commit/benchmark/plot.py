"""The measurements as a picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from mlx_commit.benchmark.survey import Measurement
from mlx_commit.files import write_figure

_SERIES = (
    ("eager_seconds", "op by op", "0.7", "o"),
    ("compiled_seconds", "op by op, compiled", "tab:blue", "x"),
    ("seconds", "mlx-commit", "tab:orange", "o"),
)


def plot_times(measurements: Sequence[Measurement], title: str, path: str | Path) -> Figure:
    """One line per workload, on a log scale, so that a line's length is the ratio."""
    figure = Figure(figsize=(9, 1.4 + 0.32 * len(measurements)), layout="constrained")
    axes = figure.subplots()
    for line, row in enumerate(measurements):
        ends = [1e3 * row.seconds, 1e3 * row.compiled_seconds]
        axes.plot(ends, [line, line], color="0.85", zorder=1)
        axes.annotate(
            f"{row.compiled_seconds / row.seconds:.1f}x",
            ((ends[0] * ends[1]) ** 0.5, line),
            xytext=(0, 2),
            textcoords="offset points",
            ha="center",
            fontsize="x-small",
        )
    lines = range(len(measurements))
    for field, label, color, marker in _SERIES:
        times = [1e3 * getattr(row, field) for row in measurements]
        axes.scatter(times, lines, color=color, marker=marker, label=label, zorder=2)
    axes.set_yticks(lines, [row.label for row in measurements])
    axes.set(xscale="log", xlabel="milliseconds", ylim=(len(measurements) - 0.5, -0.7))
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize="small", parse_math=False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    write_figure(path, figure)
    return figure
