"""Measure how closely a faster or smaller setting follows a reference.

The reference decodes one token at a time with the original weights. With no other flag, the
candidate is the model's parallel mode: drafts for a causal model, the default policy for a masked
one, and blocks for DiffusionGemma. The candidate's flags combine.

A masked model's reference fills the holes from left to right. DiffusionGemma's fixes the most
confident position of a block in each pass, and its passes include its encoder's. Quantisation is
MLX's affine kind, in groups of 64. A decode that breaks off, as on NaN logits, fails its prompt.

The five levels of the coding suite are completion, function bodies, bug fixes, algorithms, and
classes and decorators. Those of the infilling suite are single holes, pairs of holes, holes in
code, runs of three, and longer runs in open prose.

With --json it prints one object with token_match and pass_rate (both 0 to 1), verdict, partial,
the totals of reference and candidate, and the lists levels, prompts (with both texts) and tensors
(with each quantised one's error). After Ctrl-C the finished prompts are still printed.
"""

import argparse
import dataclasses
import re
from fractions import Fraction
from typing import TYPE_CHECKING

from mlx_commit.cli import options
from mlx_commit.cli.generate import DEFAULT_MODEL
from mlx_commit.cli.report import print_json
from mlx_commit.cli.suite_options import add_suite_arguments, prompts_from
from mlx_commit.cli.tables import print_table
from mlx_commit.cli.terminal import note, printable
from mlx_commit.decoding import Commit
from mlx_commit.evaluation.agreement import VERDICTS, EvalReport
from mlx_commit.evaluation.defaults import BIT_WIDTHS, GROUP_SIZE
from mlx_commit.evaluation.suites import PASS_MARKS, Prompt
from mlx_commit.integrations.request import MODES, Request

if TYPE_CHECKING:
    from mlx_commit.evaluation.decoders import Decoder
    from mlx_commit.evaluation.quantization import QuantPredicate, TensorError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser, DEFAULT_MODEL)
    parser.add_argument(
        "--fail-under",
        type=_parse_pass_rate,
        metavar="RATE",
        help="exit with status 1 below this pass rate (the share of prompts that pass): "
        "80%%, 0.8, or a verdict such as good",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    add_suite_arguments(parser)
    group = parser.add_argument_group("the candidate")
    group.add_argument(
        "--mode",
        choices=MODES,
        help="(default: what suits a policy or rule, and greedy with other weights)",
    )
    group.add_argument(
        "--candidate", metavar="MODEL", help="another checkpoint with the same tokenizer"
    )
    weights = group.add_mutually_exclusive_group()
    weights.add_argument(
        "--mlp-bits", type=int, choices=BIT_WIDTHS, help="quantise the MLP weights alone"
    )
    weights.add_argument("--bits", type=int, choices=BIT_WIDTHS, help="quantise every weight")
    weights.add_argument("--plan", metavar="FILE", help="quantise by a plan from `importance`")
    options.add_self_conditioning_argument(
        parser, "compare sparse with exact, both decoding in the candidate's mode"
    )
    options.add_draft_arguments(parser)
    options.add_commit_arguments(parser)


def run(args: argparse.Namespace) -> int:
    commit, args.mode = options.commit_from(args), options.mode_from(args)
    if commit is not None and args.mode in ("greedy", "draft"):
        raise ValueError(f"a policy or --rule needs --mode canvas or blocks, not {args.mode}")
    options.check_self_conditioning(args)
    prompts = prompts_from(args)
    reference, candidate, errors = _load_decoders(args, commit, prompts)

    from mlx_commit.evaluation.runner import EvalInterrupt, evaluate

    try:
        report = evaluate(prompts, reference, candidate, progress=True)
    except EvalInterrupt as interrupt:
        _print_report(args, interrupt.reports[0], candidate.mode, errors)
        raise
    _print_report(args, report, candidate.mode, errors)
    if args.fail_under is not None and report.pass_rate < args.fail_under:
        note(f"The pass rate of {report.pass_rate:.1%} is under {args.fail_under:.1%}.")
        return 1
    return 0


def _load_decoders(
    args: argparse.Namespace, commit: Commit | None, prompts: list[Prompt]
) -> tuple["Decoder", "Decoder", list["TensorError"]]:
    predicate = _predicate_from(args)

    from mlx_commit.evaluation.decoders import Decoder, load_model, quantized_copy

    trusted = args.trust_remote_code
    drafter = options.drafter_from(args, args.candidate or args.model)
    original = load_model(args.model, trust_remote_code=trusted, prompts=prompts)
    lm = load_model(args.candidate, trust_remote_code=trusted) if args.candidate else original
    errors: list[TensorError] = []
    if predicate:
        lm, errors = quantized_copy(lm, args.candidate or args.model, predicate)
        if not errors and not args.plan:
            raise ValueError(
                f"none of those weights can be quantised: rows must be a multiple of {GROUP_SIZE}"
            )
    # Unless asked, change one thing at a time.
    is_sparse = args.self_conditioning != "exact"
    is_parallel = commit is not None or is_sparse or lm is original
    mode = args.mode or (lm.mode_for(Request("", commit=commit)) if is_parallel else "greedy")
    reference = Decoder(original, max_tokens=args.max_tokens)
    if is_sparse:
        reference = Decoder(original, mode, commit, args.max_tokens)
        lm = lm.with_self_conditioning(args.self_conditioning)
    candidate = Decoder(lm, mode, commit, args.max_tokens, args.num_draft_tokens, drafter)
    return reference, candidate, errors


def _predicate_from(args: argparse.Namespace) -> "QuantPredicate | None":
    from mlx_commit.evaluation.checkpoint import read_headers
    from mlx_commit.evaluation.precision import PrecisionPlan, uniform_plan
    from mlx_commit.evaluation.quantization import mlp_predicate

    if args.plan is not None:
        return PrecisionPlan.load(args.plan)
    if args.bits:
        return uniform_plan(read_headers(args.candidate or args.model), args.bits)
    return mlp_predicate(args.mlp_bits) if args.mlp_bits else None


def _print_report(
    args: argparse.Namespace, report: EvalReport, mode: str, errors: list["TensorError"]
) -> None:
    setting = _describe_candidate(args, mode)
    if args.json:
        tensors = [dataclasses.asdict(error) for error in errors]
        print_json(
            {"model": args.model, "setting": setting, **report.to_dict(), "tensors": tensors}
        )
        return
    if errors:
        print_table(
            ("tensor", "bits", "mean error", "relative", "non-finite"),
            [
                (e.name, e.bits, f"{e.mean_error:.3g}", f"{e.relative_error:.1%}", e.non_finite)
                for e in errors
            ],
        )
    _print_prompts(report)
    _print_levels(report)
    reference = "exact self-conditioning" if args.self_conditioning != "exact" else None
    print(printable(f"{args.model}, {reference or 'one token at a time'} -> {setting}"))
    for result in report.results:
        if result.candidate.error:
            print(printable(f"{result.prompt.id} broke off: {result.candidate.error}"))
    if non_finite := sum(error.non_finite for error in errors):
        print(f"The quantised weights hold {non_finite} non-finite values.")
    if report.partial:
        print(f"Partial: interrupted after {len(report.results)} of {report.planned} prompts.")
    print(
        f"Verdict: {report.verdict} "
        f"(pass rate {report.pass_rate:.0%}, token match {report.token_match:.1%})"
    )


def _describe_candidate(args: argparse.Namespace, mode: str) -> str:
    parts = (
        args.candidate,
        args.mlp_bits and f"{args.mlp_bits}-bit MLP weights",
        args.bits and f"{args.bits}-bit weights",
        args.plan and f"weights planned by {args.plan}",
        args.self_conditioning != "exact" and f"{args.self_conditioning} self-conditioning",
        args.draft_model and f"drafts from {args.draft_model}",
        f"{mode} mode",
    )
    return ", ".join(filter(None, parts))


def _print_prompts(report: EvalReport) -> None:
    rows = [
        (
            result.prompt.id,
            result.prompt.level,
            f"{result.token_match:.1%}",
            "-" if result.first_divergence is None else result.first_divergence,
            "pass" if result.passed else "FAIL",
            *_costs(EvalReport([result], 1)),
        )
        for result in report.results
    ]
    print_table(("prompt", "level", "match", "diverges at", "result", "passes", "seconds"), rows)


def _print_levels(report: EvalReport) -> None:
    parts = [(str(n), f"{PASS_MARKS[n]:.0%}", part) for n, part in report.by_level().items()]
    rows = [
        (
            level,
            mark,
            f"{part.token_match:.1%}",
            "{passed}/{finished}".format_map(part.summary()),
            *_costs(part),
        )
        for level, mark, part in (*parts, ("all", "", report))
    ]
    print_table(("level", "pass mark", "match", "passed", "passes", "seconds"), rows)


def _costs(report: EvalReport) -> tuple[str, str]:
    """The passes and the time, from the reference's to the candidate's."""
    summary = report.summary()
    return (
        "{reference[passes]} -> {candidate[passes]}".format_map(summary),
        "{reference[seconds]:.1f} -> {candidate[seconds]:.1f}".format_map(summary),
    )


def _parse_pass_rate(text: str) -> float:
    verdicts = {word: lowest for lowest, word in VERDICTS}
    if text.lower() in verdicts:
        return verdicts[text.lower()]
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(%?)", text.strip())
    if not match or (number := Fraction(match[1])) > 100:
        raise argparse.ArgumentTypeError(
            f"expected a pass rate such as 80% or 0.8, or a verdict such as good, not {text!r}"
        )
    if match[2] or number >= 2:
        return float(number / 100)
    if number > 1 or (number == 1 and "." not in text):
        raise argparse.ArgumentTypeError(
            f"{text} could be a share or a percentage; write {text}%, or 100% for every prompt"
        )
    return float(number)
