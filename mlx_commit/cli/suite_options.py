"""The arguments that choose a suite's prompts."""

import argparse
import re

from mlx_commit.cli.options import positive_int
from mlx_commit.evaluation.defaults import DEFAULT_MAX_TOKENS
from mlx_commit.evaluation.suites import PASS_MARKS, Prompt, load_suite


def add_suite_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prompts")
    group.add_argument(
        "--suite",
        metavar="FILE",
        help="a JSON Lines file, or coding or infilling (default: what suits the model)",
    )
    group.add_argument(
        "--levels",
        nargs="+",
        type=_parse_levels,
        metavar="N",
        help="levels from 1 to 5, such as 1 2, 1,2 or 1-3 (default: all)",
    )
    group.add_argument(
        "--max-tokens",
        "-m",
        type=positive_int,
        default=DEFAULT_MAX_TOKENS,
        metavar="N",
        help="the longest output; a masked model fills every hole (default: %(default)s)",
    )


def prompts_from(args: argparse.Namespace) -> list[Prompt]:
    """The chosen prompts for `args.model`, whose weights are not yet needed."""
    levels = set().union(*args.levels) if args.levels else None
    if args.suite is not None:
        return load_suite(args.suite, levels)

    from mlx_commit.integrations.families import family_of

    return load_suite("infilling" if family_of(args.model).fills_holes else "coding", levels)


def _parse_levels(text: str) -> set[int]:
    levels: set[int] = set()
    for part in text.replace(",", " ").split() or [""]:
        match = re.fullmatch(r"(\d)(?:-(\d))?", part)
        span = set(range(int(match[1]), int(match[2] or match[1]) + 1)) if match else set()
        if not span or not span <= PASS_MARKS.keys():
            raise argparse.ArgumentTypeError(f"expected levels from 1 to 5, not {text!r}")
        levels |= span
    return levels
