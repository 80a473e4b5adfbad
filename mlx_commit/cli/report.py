"""The figures that the decoding commands print, and their `--json` and `--trace` outputs."""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_commit import active_backend
from mlx_commit.cli.terminal import note
from mlx_commit.decoding import Decoding, Result, Sampling, Step

STOPS = {
    "stop": "an end token",
    "length": "the token limit",
    "grammar": "the end of the grammar",
    "loop": "the loop guard (--max-repeats 0 turns it off)",
}


class Stopwatch:
    """Times a decode's steps, leaving out the time that the caller takes between them."""

    def __init__(self) -> None:
        self.total_seconds = 0.0

    def steps(self, decoding: Decoding) -> Iterator[Step]:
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


def figures(decoding: Decoding, stopwatch: Stopwatch) -> dict[str, Any]:
    result = decoding.result
    return {
        "backend": active_backend(),
        "tokens": len(result.token_ids),
        "forward_passes": result.forward_passes,
        "tokens_per_pass": result.tokens_per_pass,
        "idle_passes": result.idle_passes,
        "jump_share": result.jump_share,
        "model_seconds": decoding.model_seconds,
        "ops_seconds": stopwatch.total_seconds - decoding.model_seconds,
    }


def describe(values: dict[str, Any]) -> list[str]:
    """`figures` as two lines."""
    passes = count(values["forward_passes"], "forward pass", "forward passes")
    if "encoder_passes" in values:
        passes += f" and {count(values['encoder_passes'], 'encoder pass', 'encoder passes')}"
    outcome = f"{values['idle_passes']} idle, {values['jump_share']:.0%} jumps"
    if "guesses" in values:
        guesses = count(values["guesses"], "guess", "guesses")
        outcome += f", {values['kept_guesses']} of {guesses} kept"
    return [
        f"{count(values['tokens'], 'token', 'tokens')} in {passes}: "
        f"{values['tokens_per_pass']:.2f} tokens per pass, {outcome}",
        f"{values['model_seconds']:.2f} s in the model and the kernels, "
        f"{values['ops_seconds'] * 1e3:.1f} ms in mlx-commit's loop ({values['backend']} backend)",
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
