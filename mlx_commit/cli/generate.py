"""Stream a model's answer to a prompt, then say what it cost.

The text goes to standard output and the figures to standard error.
"""

import argparse
import dataclasses

from mlx_commit.cli import options, report
from mlx_commit.cli.outputs import check_output
from mlx_commit.cli.terminal import note, printable
from mlx_commit.cli.trace import write_trace
from mlx_commit.decoding import Stopping
from mlx_commit.integrations.request import MODES, Request, Run

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("prompt", nargs="?", help=f"the prompt, {options.TEXT_HELP}")
    prompt.add_argument(
        "--prompt",
        "-p",
        dest="escaped_prompt",
        metavar="TEXT",
        help=r"the same as in mlx-lm, where \n and \t stand for a line end and a tab",
    )
    options.add_model_argument(parser, DEFAULT_MODEL)
    parser.add_argument(
        "--mode",
        choices=MODES,
        help="one token a pass, checked drafts, a rolling canvas, or fixed blocks "
        "(default: draft for a causal model, blocks for DiffusionGemma, and canvas for a masked "
        "model or with a policy)",
    )
    parser.add_argument(
        "--max-tokens",
        "-m",
        type=options.positive_int,
        metavar="N",
        help=f"(default: {Stopping.max_tokens}, or 16 for a masked model)",
    )
    parser.add_argument("--system-prompt", metavar="TEXT", help="for the chat template")
    parser.add_argument(
        "--ignore-chat-template", action="store_true", help="continue the prompt as it stands"
    )
    parser.add_argument(
        "--extra-eos-token",
        nargs="+",
        default=(),
        metavar="TOKEN",
        help="more tokens to stop at, each an id, a vocabulary entry or the text of one token",
    )
    grammar = parser.add_mutually_exclusive_group()
    grammar.add_argument("--json-schema", metavar="FILE", help="write JSON that fits this schema")
    grammar.add_argument(
        "--regex", metavar="PATTERN", help="write text that matches this as a whole"
    )
    parser.add_argument(
        "--width",
        type=options.positive_int,
        metavar="N",
        help="positions on the canvas or in a block (default: what suits the model)",
    )
    options.add_self_conditioning_argument(
        parser, "sparse is quicker but approximate, and `eval` shows by how much"
    )
    report.add_output_arguments(parser)
    options.add_draft_arguments(parser)
    options.add_sampling_arguments(parser)
    options.add_repetition_arguments(parser)
    options.add_commit_arguments(parser)


def run(args: argparse.Namespace) -> int:
    request, grammar = _read_request(args), _read_grammar(args)

    from mlx_commit.integrations.families import family_of, load_language_model

    # Say so before any weights are fetched.
    if request.mode in ("greedy", "draft") and not family_of(args.model).writes_in_order:
        flag = "--draft-model" if args.draft_model else f"--mode {request.mode}"
        raise ValueError(f"{flag} needs a causal model; leave it out for this one")
    if grammar and family_of(args.model).fills_holes:
        raise ValueError("a masked model takes no --json-schema and no --regex")
    options.check_self_conditioning(args)
    request = dataclasses.replace(request, drafter=options.drafter_from(args, args.model))
    lm = load_language_model(
        args.model, trust_remote_code=args.trust_remote_code, check=lambda lm: lm.start(request)
    )
    if args.self_conditioning != "exact":
        lm = lm.with_self_conditioning(args.self_conditioning)
    if grammar:
        from mlx_commit.integrations.grammars import matcher

        sampling = dataclasses.replace(request.sampling, grammar=matcher(lm, grammar))
        request = dataclasses.replace(request, sampling=sampling)
    started, stopwatch = lm.start(request), report.Stopwatch()
    if started.warning:
        note(started.warning)

    stream = lm.text_stream(after=started.continues)
    text, has_space = "", started.has_space
    try:
        for step in stopwatch.steps(started.decoding):
            piece = stream.add(step.token_ids[: -1 if step.stop_reason == "stop" else None])
            if piece and has_space:
                piece, has_space = piece.removeprefix(" "), False
            text += piece
            if not args.json:
                print(printable(piece), end="", flush=True)
    finally:
        # After an error or Ctrl-C, what was committed is still worth having.
        if (result := started.decoding.result).steps:
            text += stream.rest()
            try:
                if not args.json:
                    print(printable(stream.rest()), flush=True)
                _report(args, request, started, stopwatch, text)
            finally:
                if args.trace:
                    write_trace(args.trace, result, lm.token_text, title=request.text, text=text)
    return 0


def _read_request(args: argparse.Namespace) -> Request:
    """Check all that can be checked without the model."""
    if args.prompt is not None:
        prompt = options.read_text(args.prompt)
    else:
        unescaped = args.escaped_prompt.replace("\\n", "\n").replace("\\t", "\t")
        prompt = options.read_text(unescaped, keep_line_end=True)
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    for text in (args.system_prompt or "", *args.extra_eos_token):
        options.checked_text(text)
    check_output(
        args.trace, others=[args.policy, args.json_schema], models=[args.model, args.draft_model]
    )
    return Request(
        prompt,
        options.mode_from(args),
        options.commit_from(args),
        options.sampling_from(args),
        max_tokens=args.max_tokens,
        max_repeats=args.max_repeats,
        width=args.width,
        draft_tokens=args.num_draft_tokens,
        system_prompt=args.system_prompt,
        chat=not args.ignore_chat_template,
        extra_stops=tuple(args.extra_eos_token),
    )


def _read_grammar(args: argparse.Namespace) -> str | None:
    if args.json_schema is None and args.regex is None:
        return None
    from mlx_commit.integrations import grammars

    if args.regex is None:
        return grammars.read_json_schema(args.json_schema)
    return grammars.from_regex(options.checked_text(args.regex))


def _report(
    args: argparse.Namespace, request: Request, started: Run, stopwatch: report.Stopwatch, text: str
) -> None:
    result = started.decoding.result
    figures = report.figures(started.decoding, stopwatch)
    if started.encoder:
        figures["encoder_passes"] = started.encoder.encoder_passes
    if started.mode == "draft":
        figures["guesses"] = sum(step.guessed for step in result.steps)
        figures["kept_guesses"] = sum(step.kept for step in result.steps)
    if args.json:
        summary = {"model": args.model, "mode": started.mode, "stop_reason": result.stop_reason}
        report.print_json({"text": text, **summary, **figures})
    elif result.stop_reason:
        note(f"-- {started.mode} mode, stopped by {report.STOPS[result.stop_reason]}")
        for line in report.describe(figures):
            note(f"-- {line}")
    report.note_unsampled(result, request.sampling)
