"""Search the commit policy's parameters for a model and a suite.

The winner is chosen on half of the prompts, reported on the other half beside the defaults, and
written to a file that --policy reads. After Ctrl-C the best policy so far is saved, but never over
an existing file.

With --json it prints one object with policy, held_out, tuning, weights, partial and trials.
"""

import argparse
import dataclasses
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_commit.cli import options
from mlx_commit.cli.fill import DEFAULT_MODEL
from mlx_commit.cli.outputs import check_output
from mlx_commit.cli.report import print_json
from mlx_commit.cli.suite_options import add_suite_arguments, prompts_from
from mlx_commit.cli.tables import print_table
from mlx_commit.cli.terminal import note
from mlx_commit.evaluation.defaults import DEFAULT_TRIALS
from mlx_commit.evaluation.suites import split_suite
from mlx_commit.integrations.request import Request

if TYPE_CHECKING:
    from mlx_commit.evaluation.tuning import TuneReport

_DEFAULT_OUTPUT = "tuned-policy.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser, DEFAULT_MODEL)
    parser.add_argument(
        "--trials",
        type=options.positive_int,
        default=DEFAULT_TRIALS,
        metavar="N",
        help="how many policies to try, the defaults included (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, help="picks the policies (default: 0)")
    parser.add_argument(
        "--output",
        "-o",
        metavar="FILE",
        help=f"where to write the winner (default: {_DEFAULT_OUTPUT}, unless that exists)",
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="draw tokens per pass against agreement (.png, .svg, .pdf)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    add_suite_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _check_outputs(args)
    prompts = prompts_from(args)
    split_suite(prompts)  # Refuses too small a suite before the model is fetched.

    from mlx_commit.evaluation.decoders import load_model
    from mlx_commit.evaluation.tuning import TuneInterrupt, sample_policies, tune

    lm = load_model(args.model, trust_remote_code=args.trust_remote_code, prompts=prompts)
    if lm.mode_for(Request("")) == "draft":
        note(
            "A causal model commits only verified tokens, so a policy changes its passes and "
            "never its text. Drafts usually need fewer passes than any policy."
        )
    policies = sample_policies(lm, args.trials, args.seed)
    try:
        report = tune(lm, prompts, policies=policies, max_tokens=args.max_tokens, progress=True)
    except TuneInterrupt as interrupt:
        # Part of a search must not replace the winner of a whole one.
        _deliver(args, interrupt.report, _unused(args.output or _DEFAULT_OUTPUT, "partial"))
        raise
    # Another search may have taken the default name in the meantime.
    _deliver(args, report, args.output or _unused(_DEFAULT_OUTPUT, "new"))
    return 0


def _deliver(args: argparse.Namespace, report: "TuneReport", output: str) -> None:
    """Print the winner and save it, so that neither a full disk nor a closed pipe loses it."""
    try:
        if args.json:
            print_json({"model": args.model, "output": output, **report.to_dict()})
        else:
            _print_report(report)
        sys.stdout.flush()
    finally:
        report.policy.save(output)
    note(f"Wrote the winner to {output}; use it with --policy.")
    if args.plot:
        from mlx_commit.evaluation.plot import plot_tuning

        plot_tuning(report, args.plot)


def _check_outputs(args: argparse.Namespace) -> None:
    if args.output is None and os.path.lexists(_DEFAULT_OUTPUT):
        raise ValueError(
            f"{_DEFAULT_OUTPUT} exists; give --output another name, or that name to replace it"
        )
    output = _DEFAULT_OUTPUT if args.output is None else args.output
    check_output(output, others=[args.suite], models=[args.model])
    check_output(args.plot, others=[args.suite, output], models=[args.model])
    if args.plot is not None:
        from mlx_commit.evaluation.plot import check_plot_format

        check_plot_format(args.plot)


def _unused(name: str, label: str) -> str:
    """`name` if no file has it, or else the first free one like `name.label.json`."""
    path, free, number = Path(name), name, 1
    while os.path.lexists(free):
        free = str(path.with_suffix(f".{label}{number if number > 1 else ''}{path.suffix}"))
        number += 1
    return free


def _print_report(report: "TuneReport") -> None:
    defaults, winner = report.tuning.defaults, report.tuning.winner
    before, after = dataclasses.asdict(defaults.policy), dataclasses.asdict(winner.policy)
    changes = [(name, before[name], after[name]) for name in before if before[name] != after[name]]
    if changes:
        print_table(("parameter", "defaults", "winner"), changes)

    trials, columns = [defaults, winner], ["", "tuning: defaults", "winner"]
    if held_out := report.held_out:
        trials += [held_out.defaults, held_out.winner]
        columns += ["held out: defaults", "winner"]
    components = [
        # Adding zero drops the sign of -0.0.
        (f"reward: {name}", *(f"{t.reward.components[name] + 0.0:.3f}" for t in trials))
        for name in winner.reward.components
    ]
    print_table(
        columns,
        [
            ("token match", *(f"{t.token_match:.1%}" for t in trials)),
            ("tokens per pass", *(f"{t.tokens_per_pass:.2f}" for t in trials)),
            *components,
            ("reward: total", *(f"{t.reward.total:.3f}" for t in trials)),
        ],
    )
    print(
        f"Policies tried: {len(report.trials)}. "
        f"Forward passes: {report.passes_computed} computed for {report.passes_needed} needed."
    )
    if not held_out:
        print(
            f"Partial: interrupted after {len(report.tuning.prompts)} of the tuning prompts. "
            "The winner has not been checked on the held-out ones."
        )
    elif not changes:
        print("No policy beat the defaults on the tuning prompts.")
    else:
        lead = held_out.winner.reward.total - held_out.defaults.reward.total
        outcome = "beats" if lead > 0 else "loses to" if lead < 0 else "ties with"
        print(f"On the held-out prompts the winner {outcome} the defaults ({lead:+.3f}).")
