"""Stream a model's answer to a prompt, then say what it cost.

The text goes to standard output and the figures to standard error.
"""

import argparse
import dataclasses
from typing import TYPE_CHECKING, NamedTuple

from mlx_commit.cli import options, report
from mlx_commit.cli.terminal import note, printable
from mlx_commit.decoding import (
    Commit,
    Decoding,
    PromptLookup,
    Sampling,
    Stopping,
    TokenIds,
    decode_canvas,
    decode_causal_canvas,
    decode_tokens,
)
from mlx_commit.decoding.adapters import CAUSAL_WIDTH, FILL_WIDTH
from mlx_commit.decoding.trace import write_trace

if TYPE_CHECKING:
    from mlx_commit.integrations.text import TextModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_MASKED_MAX_TOKENS = 16


class _Request(NamedTuple):
    prompt: str
    mode: str | None
    commit: Commit | None
    sampling: Sampling
    stopwatch: report.Stopwatch


class _Run(NamedTuple):
    lm: "TextModel"
    mode: str
    decoding: Decoding
    continues: TokenIds = ()
    """The tokens that the output carries on from, when it is not an answer of its own."""
    has_space: bool = False
    """Whether the prompt ends in a space that the model did not see, and will write again."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("prompt", nargs="?", help="the prompt, or - for standard input")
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
        choices=("greedy", "draft", "canvas"),
        help="one token a pass, checked prompt-lookup drafts, or a rolling canvas "
        "(default: draft for a causal model, canvas for others or with a policy or rule)",
    )
    parser.add_argument(
        "--max-tokens",
        "-m",
        type=options.positive_int,
        metavar="N",
        help=f"(default: {Stopping.max_tokens}, or {_MASKED_MAX_TOKENS} for a masked model)",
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
        help="more tokens to stop at, each an id or a vocabulary entry",
    )
    parser.add_argument(
        "--num-draft-tokens",
        type=options.positive_int,
        default=PromptLookup.max_tokens,
        metavar="N",
        help="the longest draft (default: %(default)s)",
    )
    parser.add_argument(
        "--width",
        type=options.positive_int,
        metavar="N",
        help="positions on the canvas (default: what suits the model)",
    )
    report.add_output_arguments(parser)
    options.add_sampling_arguments(parser)
    options.add_repetition_arguments(parser)
    options.add_commit_arguments(parser)


def run(args: argparse.Namespace) -> int:
    request = _read_request(args)

    from mlx_commit.integrations.hub import require_kind
    from mlx_commit.integrations.text import TextStream

    kind, _ = require_kind(args.model, "causal", "diffusion", "masked")
    if kind != "causal" and request.mode not in (None, "canvas"):
        raise ValueError(
            f"--mode {request.mode} needs a causal model; use --mode canvas for this one"
        )
    start = {"causal": _start_causal, "diffusion": _start_diffusion, "masked": _start_masked}[kind]
    started = start(args, request)

    stream = TextStream(started.lm.tokenizer, after=started.continues)
    text, has_space = "", started.has_space
    try:
        for step in request.stopwatch.steps(started.decoding):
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
                _report(args, request, started, text)
            finally:
                if args.trace:
                    token_text = started.lm.token_text
                    write_trace(args.trace, result, token_text, title=request.prompt, text=text)
    return 0


def _read_request(args: argparse.Namespace) -> _Request:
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
    commit, mode = options.commit_from(args), args.mode
    if commit is not None or args.width is not None:
        if mode not in (None, "canvas"):
            raise ValueError(f"a policy, --rule and --width need --mode canvas, not --mode {mode}")
        mode = "canvas"
    if args.trace:
        options.check_writable(args.trace)
    return _Request(prompt, mode, commit, options.sampling_from(args), report.Stopwatch())


def _prepare(lm: "TextModel", args: argparse.Namespace, text: str) -> tuple[TokenIds, Stopping]:
    prompt = lm.encode(text, system_prompt=args.system_prompt, chat=not args.ignore_chat_template)
    stopping = lm.stopping(prompt, args.max_tokens or Stopping.max_tokens, args.max_repeats)
    try:
        stop_ids = (*stopping.stop_token_ids, *map(lm.token_id, args.extra_eos_token))
    except ValueError as error:
        raise ValueError(f"--extra-eos-token {error}") from error
    return prompt, dataclasses.replace(stopping, stop_token_ids=stop_ids)


def _continued(lm: "TextModel", args: argparse.Namespace, prompt: TokenIds) -> TokenIds:
    return () if lm.has_chat_template and not args.ignore_chat_template else prompt


def _start_causal(args: argparse.Namespace, request: _Request) -> _Run:
    from mlx_commit.integrations.causal import load_causal

    lm = load_causal(args.model, trust_remote_code=args.trust_remote_code)
    prompt, stopping = _prepare(lm, args, request.prompt)
    cached = lm.model()
    mode = request.mode or ("draft" if cached.can_trim else "greedy")
    if mode != "greedy" and not cached.can_trim:
        raise ValueError(
            f"--mode {mode} takes back rejected tokens, which the sliding or recurrent cache of "
            f"{args.model} cannot do; use --mode greedy"
        )
    model = request.stopwatch.timed(cached)
    if mode == "canvas":
        decoding = decode_causal_canvas(
            model,
            prompt,
            stopping,
            lm.vocab_size,
            commit=request.commit,
            sampling=request.sampling,
            width=args.width or CAUSAL_WIDTH,
        )
    else:
        drafter = PromptLookup(args.num_draft_tokens) if mode == "draft" else None
        decoding = decode_tokens(
            model, prompt, stopping, sampling=request.sampling, drafter=drafter
        )
    return _Run(lm, mode, decoding, _continued(lm, args, prompt))


def _start_diffusion(args: argparse.Namespace, request: _Request) -> _Run:
    from mlx_commit.integrations.diffusion_gemma import load_diffusion

    lm = load_diffusion(args.model, trust_remote_code=args.trust_remote_code)
    prompt, stopping = _prepare(lm, args, request.prompt)
    decoding = decode_canvas(
        request.stopwatch.timed(lm.model()),
        [prompt],
        lm.canvas(args.width),
        stopping,
        commit=request.commit,
        sampling=request.sampling,
    )
    return _Run(lm, "canvas", decoding, _continued(lm, args, prompt))


def _start_masked(args: argparse.Namespace, request: _Request) -> _Run:
    from mlx_commit.integrations.masked import MASK, load_masked

    if args.system_prompt or args.extra_eos_token:
        raise ValueError("a masked model takes no --system-prompt and no --extra-eos-token")
    has_masks = ValueError("the prompt has masks of its own; use `mlx-commit fill` for those")
    if MASK in request.prompt:
        raise has_masks
    lm = load_masked(
        args.model, trust_remote_code=args.trust_remote_code, texts=[request.prompt + MASK]
    )
    if lm.tokenizer.mask_token in request.prompt:
        raise has_masks
    prompt = lm.encode(request.prompt, chat=False)
    holes = lm.stopping(prompt, args.max_tokens or _MASKED_MAX_TOKENS).max_tokens
    decoding = lm.fill(
        request.prompt + MASK * holes,
        commit=request.commit,
        sampling=request.sampling,
        width=args.width or FILL_WIDTH,
        model=request.stopwatch.timed(lm.model()),
    )
    note("A masked model writes free text poorly; `mlx-commit fill` is what it is good at.")
    words = lm.tokenizer.encode(request.prompt, add_special_tokens=False)
    return _Run(lm, "canvas", decoding, tuple(words), has_space=request.prompt[-1].isspace())


def _report(args: argparse.Namespace, request: _Request, started: _Run, text: str) -> None:
    result = started.decoding.result
    figures = report.figures(result, request.stopwatch)
    if args.json:
        summary = {"model": args.model, "mode": started.mode, "stop_reason": result.stop_reason}
        report.print_json({"text": text, **summary, **figures})
    elif result.stop_reason:
        note(f"-- {started.mode} mode, stopped by {report.STOPS[result.stop_reason]}")
        for line in report.describe(figures):
            note(f"-- {line}")
    report.note_unsampled(result, request.sampling)
