"""Fill the [MASK] holes of a text, several in a pass where the model is sure.

Prints the text, then the tokens that each step committed and why. A jump never fills two
holes that touch, unless --jump-failure-budget is above 2. BERT's tokens do not record spaces, so
next to punctuation the spacing is yours.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from mlx_commit.cli import options, report
from mlx_commit.cli.outputs import check_output
from mlx_commit.cli.terminal import note, printable
from mlx_commit.cli.trace import write_trace
from mlx_commit.decoding import Step
from mlx_commit.decoding.loops.adapters import FILL_WIDTH
from mlx_commit.integrations.request import Request

DEFAULT_MODEL = "answerdotai/ModernBERT-base"

_LONG_TEXT = 512  # tokens, from which one pass takes seconds on a CPU
_WHY = {
    "budget": "within the failure budget",
    "jump": "forced jump, since waiting would change nothing",
    "rule": "accepted by the rule",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", help=f"a text with one [MASK] per token, {options.TEXT_HELP}")
    options.add_model_argument(parser, DEFAULT_MODEL)
    parser.add_argument(
        "--width",
        type=options.positive_int,
        default=FILL_WIDTH,
        metavar="N",
        help="how many of the next holes a step looks at (default: %(default)s)",
    )
    report.add_output_arguments(parser)
    options.add_commit_arguments(parser, waiting=False)
    options.add_sampling_arguments(parser)


def run(args: argparse.Namespace) -> int:
    text, line_end = options.read_text(args.text, keep_crlf=True), "\n"
    if args.text == "-" and text.endswith("\r"):
        text, line_end = text[:-1], "\r\n"
    commit, sampling = options.commit_from(args), options.sampling_from(args)
    if "[MASK]" not in text and "<mask>" not in text:
        raise ValueError("the text has no mask; write [MASK] for each token to fill")
    check_output(args.trace, others=[args.policy], models=[args.model])

    from mlx_commit.evaluation.progress import progress_bar
    from mlx_commit.integrations.masked import load_masked

    lm = load_masked(args.model, trust_remote_code=args.trust_remote_code, texts=[text])
    token_ids = lm.encode_holes(text)
    holes = token_ids.count(lm.mask_id)
    if len(token_ids) >= _LONG_TEXT:
        note(
            f"-- filling {report.count(holes, 'hole', 'holes')}; every pass reads all "
            f"{len(token_ids)} tokens, so a shorter text is much quicker"
        )
    stopwatch = report.Stopwatch()
    request = Request(text, None, commit, sampling, width=args.width, fills_holes=True)
    decoding = lm.start(request).decoding
    steps = []
    try:
        with progress_bar(holes, "hole", shown=len(token_ids) >= _LONG_TEXT) as bar:
            for step in stopwatch.steps(decoding):
                steps.append(_record(step, lm.token_text))
                bar.update(len(step.accepted))
    finally:
        # After an error or Ctrl-C, the holes filled so far are still worth having.
        if steps:
            filled = lm.render(text, decoding.result.token_ids)
            try:
                _print(args, filled, line_end, steps, report.figures(decoding, stopwatch))
                report.note_unsampled(decoding.result, sampling)
            finally:
                if args.trace:
                    write_trace(args.trace, decoding.result, lm.token_text, title=text, text=filled)
    return 0


def _print(
    args: argparse.Namespace,
    filled: str,
    line_end: str,
    steps: list[dict[str, Any]],
    figures: dict[str, Any],
) -> None:
    if args.json:
        report.print_json({"text": filled, "model": args.model, **figures, "steps": steps})
    else:
        print(
            printable(
                "\n".join([filled + line_end, *map(_describe, steps), *report.describe(figures)])
            )
        )


def _record(step: Step, token_text: Callable[[Sequence[int]], str]) -> dict[str, Any]:
    tokens = [
        {
            "hole": step.start + offset + 1,
            "id": step.proposal[offset],
            "text": token_text([step.proposal[offset]]),
            "confidence": step.confidence[offset],
        }
        for offset in step.accepted
    ]
    return {"step": step.number, "reason": step.reason, "tokens": tokens}


def _describe(record: dict[str, Any]) -> str:
    tokens = ", ".join(
        f"hole {token['hole']} {token['text'].strip(' ')!r} ({token['confidence']:.1%})"
        for token in record["tokens"]
    )
    return f"step {record['step']}: {tokens}: {_WHY[record['reason']]}"
