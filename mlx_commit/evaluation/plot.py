"""The trade-off that a tuning run found."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mlx_commit.files import write_figure

from .tuning import TuneReport


def check_plot_format(path: str | Path) -> None:
    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"Cannot tell the image format of {path}. End it in .png, .svg or .pdf.")


def plot_tuning(report: TuneReport, path: str | Path) -> Figure:
    """Draw tokens per pass against agreement for every policy that was tried."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.scatter(
        [trial.token_match for trial in report.trials],
        [trial.tokens_per_pass for trial in report.trials],
        s=16,
        color="0.7",
        label="policies tried, tuning prompts",
    )
    for name, color, marker in (("defaults", "tab:blue", "s"), ("winner", "tab:orange", "o")):
        for part, split in (("tuning", report.tuning), ("held-out", report.held_out)):
            if split is None:
                continue
            trial = getattr(split, name)
            axes.scatter(
                trial.token_match,
                trial.tokens_per_pass,
                s=70,
                marker=marker,
                edgecolors=color,
                facecolors=color if split is report.held_out else "none",
                label=f"{name}, {part} prompts",
            )
    axes.set(xlabel="token match with the reference", ylabel="tokens per pass")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(fontsize="small")
    write_figure(path, figure)
    return figure
