"""The figures that the decoding commands print, and their `--json` and `--trace` outputs."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import mlx.core as mx

from mlx_commit import active_backend
from mlx_commit.cli.terminal import note
from mlx_commit.decoding import Decoding, Result, Sampling, Step

Model = TypeVar("Model", bound=Callable[..., Any])

STOPS = {
    "stop": "an end token",
    "length": "the token limit",
    "loop": "the loop guard (--max-repeats 0 turns it off)",
}


class Stopwatch:
    """Splits a decode's time between the model and the rest: our ops and the loop around them."""

    def __init__(self) -> None:
        self.model_seconds = 0.0
        self.total_seconds = 0.0

    def timed(self, model: Model) -> Model:
        """`model`, made to finish its lazy work before it returns."""

        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            try:
                output = model(*arguments)
                mx.eval(output)
            finally:
                self.model_seconds += time.perf_counter() - start
            return output

        return cast(Model, call)

    def steps(self, decoding: Decoding) -> Iterator[Step]:
        """The steps of a decode, leaving out the time that the caller takes between them."""
        while True:
            start = time.perf_counter()
            try:
                step = next(decoding, None)
            finally:
                self.total_seconds += time.perf_counter() - start
            if step is None:
                return
            yield step


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE.html", help="draw the steps on a self-contained page"
    )


def figures(result: Result, stopwatch: Stopwatch) -> dict[str, Any]:
    return {
        "backend": active_backend(),
        "tokens": len(result.token_ids),
        "forward_passes": result.forward_passes,
        "tokens_per_pass": result.tokens_per_pass,
        "idle_passes": result.idle_passes,
        "jump_share": result.jump_share,
        "model_seconds": stopwatch.model_seconds,
        "ops_seconds": stopwatch.total_seconds - stopwatch.model_seconds,
    }


def describe(values: dict[str, Any]) -> list[str]:
    """`figures` as two lines."""
    return [
        f"{count(values['tokens'], 'token', 'tokens')} in "
        f"{count(values['forward_passes'], 'forward pass', 'forward passes')}: "
        f"{values['tokens_per_pass']:.2f} tokens per pass, {values['idle_passes']} idle, "
        f"{values['jump_share']:.0%} jumps",
        f"{values['model_seconds']:.2f} s in the model, {values['ops_seconds'] * 1e3:.1f} ms in "
        f"mlx-commit's ops and loop ({values['backend']} backend)",
    ]


def note_unsampled(result: Result, sampling: Sampling) -> None:
    """Say so when jumps overrode a temperature, or `--temp` and `--seed` would look broken."""
    jumped = sum(step.length for step in result.steps if step.reason == "jump")
    if sampling.temperature and jumped:
        note(
            f"-- jumps took the likeliest token at {jumped} of {len(result.token_ids)} positions, "
            "whatever --temp is; to sample them all, use a rule such as --rule threshold"
        )


def count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def print_json(values: dict[str, Any]) -> None:
    print(json.dumps(values, indent=2, allow_nan=False))
