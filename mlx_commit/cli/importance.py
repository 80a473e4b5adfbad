"""Rank a model's tensors, and plan their precision for a memory budget.

Only the safetensors headers are read, unless --measure or --compare is given.

With --json it prints one object with tensors, most important first. With a budget, the object also
has plan and uniform.
"""

import argparse
import collections
from typing import TYPE_CHECKING, Any

from mlx_commit.cli import options
from mlx_commit.cli.outputs import check_output
from mlx_commit.cli.report import print_json
from mlx_commit.cli.suite_options import add_suite_arguments, prompts_from
from mlx_commit.cli.tables import print_table
from mlx_commit.cli.terminal import note
from mlx_commit.evaluation.sizes import format_size, parse_size

if TYPE_CHECKING:
    from mlx_commit.evaluation.comparison import UniformComparison
    from mlx_commit.evaluation.importance import TensorImportance
    from mlx_commit.evaluation.precision import PrecisionPlan

_FACTORS = ("score", "type", "position", "access", "sensitivity", "smallness")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder or a safetensors file")
    parser.add_argument(
        "--measure", action="store_true", help="read the weights to measure their sensitivity"
    )
    parser.add_argument(
        "--budget",
        metavar="SIZE",
        help="plan for weights of this size, scales included, and not for activations or the KV "
        "cache: 150MB (powers of 1000) or 1.5GiB (of 1024)",
    )
    parser.add_argument(
        "--output", "-o", metavar="FILE", help="save the plan, for `eval --plan` or mlx-lm"
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="decode a suite under the plan and under uniform quantisation within the budget",
    )
    parser.add_argument(
        "--top", type=options.positive_int, metavar="N", help="list only the first N tensors"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    options.add_trust_argument(parser)
    add_suite_arguments(parser)


def run(args: argparse.Namespace) -> int:
    budget = _check_arguments(args)

    from mlx_commit.evaluation.importance import rank_tensors
    from mlx_commit.evaluation.precision import plan_precision, uniform_plan, widest_uniform_bits

    prompts = prompts_from(args) if args.compare else None
    ranking = rank_tensors(args.model, measure=args.measure, progress=True)
    headers = [entry.tensor for entry in ranking]
    summary: dict[str, Any] = {"model": args.model, "nbytes": sum(h.nbytes for h in headers)}
    plan = None
    if budget is not None:
        plan, bits = plan_precision(ranking, budget), widest_uniform_bits(headers, budget)
        uniform = {"bits": bits, "nbytes": uniform_plan(headers, bits).nbytes}
        summary |= {"budget": budget, "plan": plan.to_dict(), "uniform": uniform}
        if args.output:
            plan.save(args.output)
            note(f"Wrote the plan to {args.output}.")

    comparison = None
    try:
        if plan and prompts:
            from mlx_commit.evaluation.comparison import compare_with_uniform

            comparison = compare_with_uniform(
                args.model,
                plan,
                bits,
                prompts,
                max_tokens=args.max_tokens,
                progress=True,
                trust_remote_code=args.trust_remote_code,
            )
            summary["comparison"] = comparison.to_dict()
    except KeyboardInterrupt:
        # The ranking and the plan are finished, and may have taken long to measure.
        _print_report(args, ranking, summary, plan, None)
        raise
    _print_report(args, ranking, summary, plan, comparison)
    return 0


def _print_report(
    args: argparse.Namespace,
    ranking: list["TensorImportance"],
    summary: dict[str, Any],
    plan: "PrecisionPlan | None",
    comparison: "UniformComparison | None",
) -> None:
    tensors = [_describe(entry, plan) for entry in ranking[: args.top]]
    if args.json:
        print_json({**summary, "tensors": tensors})
        return
    _print_tensors(tensors, planned=plan is not None)
    print(f"{len(ranking)} tensors, {format_size(summary['nbytes'])} as stored.")
    if plan:
        _print_plan(plan, summary, comparison)


def _check_arguments(args: argparse.Namespace) -> int | None:
    """The budget in bytes, if there is one."""
    if args.budget is None and (args.output or args.compare):
        raise ValueError("--output and --compare need a plan; add a --budget such as 150MB")
    if not args.compare and (args.suite or args.levels):
        raise ValueError("--suite and --levels choose the prompts of --compare; add that flag")
    check_output(args.output, others=[args.suite], models=[args.model])
    return None if args.budget is None else parse_size(args.budget)


def _describe(entry: "TensorImportance", plan: "PrecisionPlan | None") -> dict[str, Any]:
    tensor = entry.tensor
    return {
        "name": tensor.name,
        "kind": entry.kind,
        "layer": entry.layer,
        "dtype": tensor.dtype,
        "shape": tensor.shape,
        "nbytes": tensor.nbytes,
        **{factor: getattr(entry, factor) for factor in _FACTORS},
        **({"bits": plan.bits_of(tensor)} if plan else {}),
    }


def _print_tensors(tensors: list[dict[str, Any]], planned: bool) -> None:
    rows = [
        (
            tensor["name"],
            tensor["kind"],
            format_size(tensor["nbytes"]),
            *(f"{tensor[factor]:.3f}" for factor in _FACTORS),
            *([tensor["bits"] or tensor["dtype"]] if planned else []),
        )
        for tensor in tensors
    ]
    print_table(("tensor", "kind", "size", *_FACTORS, *(["bits"] if planned else [])), rows, left=2)


def _print_plan(
    plan: "PrecisionPlan", summary: dict[str, Any], comparison: "UniformComparison | None"
) -> None:
    counts = collections.Counter(plan.bits.values())
    mix = ", ".join(f"{counts[b]} {_width(b)}" for b in sorted(counts, key=lambda b: b or 16))
    uniform = summary["uniform"]
    print(f"Plan: {format_size(plan.nbytes)} of {format_size(summary['budget'])}; weights: {mix}.")
    print(
        f"Uniform within the budget: {format_size(uniform['nbytes'])}, {_width(uniform['bits'])}."
    )
    if comparison:
        sides = (
            ("plan", plan.nbytes, comparison.plan),
            ("uniform", uniform["nbytes"], comparison.uniform),
        )
        print()
        print_table(
            ("weights", "bytes", "token match", "pass rate", "verdict"),
            [
                (
                    name,
                    nbytes,
                    f"{report.token_match:.1%}",
                    f"{report.pass_rate:.0%}",
                    report.verdict,
                )
                for name, nbytes, report in sides
            ],
        )
        print(f"A {comparison.outcome} for the plan, by token match.")


def _width(bits: int | None) -> str:
    return f"at {bits} bits" if bits else "as stored"
