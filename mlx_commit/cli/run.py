"""Start a command of mlx-lm or mlx-vlm with our ops under it.

When it ends, a line says how many calls our kernels served, and why any were left to the host.
For example: mlx-commit run mlx_lm.server --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import importlib
import sys
import warnings
from collections.abc import Callable
from importlib import metadata
from typing import TYPE_CHECKING

import mlx_commit
from mlx_commit.cli.terminal import note

if TYPE_CHECKING:
    from mlx_commit.integrations.patching import Patch

# The commands that call something that we replace.
_HELPED = {
    "mlx_lm": ("benchmark", "chat", "evaluate", "generate", "lora", "perplexity", "server"),
    "mlx_vlm": ("chat", "chat_ui", "generate", "server", "train"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--self-conditioning",
        choices=("exact", "sparse"),
        default="exact",
        help="sparse approximates DiffusionGemma's second product with its table (default: exact)",
    )
    parser.add_argument(
        "module", metavar="MODULE", help="such as mlx_lm.server or mlx_vlm.generate"
    )
    arguments = parser.add_argument(
        "arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="the command's own arguments"
    )
    arguments.required = False  # Or a usage error would list them as missing.


def run(args: argparse.Namespace) -> int:
    command, arguments = _command(args.module, args.arguments)
    host = command.module.partition(".")[0]
    if args.self_conditioning != "exact" and host != "mlx_vlm":
        raise ValueError("--self-conditioning is for DiffusionGemma, which mlx_vlm runs.")
    main = command.load()
    if command.name.partition(".")[2] not in _HELPED[host]:
        helped = ", ".join(_HELPED[host])
        note(f"mlx-commit: cannot help {command.name}, which runs unpatched. We help: {helped}.")
        return _start(main, command.name, arguments)
    with warnings.catch_warnings(record=True) as caught:
        applied = mlx_commit.patch(host, self_conditioning=args.self_conditioning, strict=False)
    for warning in caught:
        note(f"mlx-commit: warning: {warning.message}")
    note(f"mlx-commit: {_summary(host, applied, args.self_conditioning)}")
    if command.name == "mlx_vlm.train":
        note("mlx-commit: cannot help the losses of mlx_vlm.train, only its sampling of rollouts.")

    try:
        with applied:
            if command.name.endswith(".server") and {"-h", "--help"}.isdisjoint(arguments):
                _warm_up(applied, args.self_conditioning)
            return _start(main, command.name, arguments)
    finally:
        # `--help` and a usage error have nothing to report.
        if applied.served or applied.declined or not isinstance(sys.exception(), SystemExit):
            note(f"mlx-commit: {_counts(applied)}")


def _start(main: Callable[[], object], name: str, arguments: list[str]) -> int:
    own_arguments, sys.argv = sys.argv, [name, *arguments]
    try:
        status = main()
    finally:
        sys.argv = own_arguments
    return status if isinstance(status, int) else 0


def _command(name: str, arguments: list[str]) -> tuple[metadata.EntryPoint, list[str]]:
    """One of a host's console scripts, and the arguments that are left for it."""
    host = name.partition(".")[0]
    if host not in _HELPED:
        raise ValueError(
            f"{name!r} is not a command of mlx-lm or mlx-vlm, such as mlx_lm.server. In a program "
            "of your own, call mlx_commit.patch()."
        )
    importlib.import_module(host)
    commands = metadata.distribution(host).entry_points.select(group="console_scripts")
    if arguments and f"{name}.{arguments[0]}" in commands.names:  # As in `mlx_vlm server`.
        name, arguments = f"{name}.{arguments[0]}", arguments[1:]
    if name not in commands.names:
        raise ValueError(
            f"There is no {name!r}. Choose one of: {', '.join(sorted(commands.names))}."
        )
    return commands[name], arguments


def _warm_up(applied: "Patch", self_conditioning: str) -> None:
    from mlx_commit.integrations.patching.warming import warm_up_parts

    if applied.models and mlx_commit.active_backend() in ("metal", "cuda"):
        note("mlx-commit: compiling and checking our kernels, so that no request waits for them")
        warm_up_parts(applied.models, sparse=self_conditioning == "sparse")


def _counts(applied: "Patch") -> str:
    served, declined = applied.served.total(), applied.declined.total()
    reasons = "; ".join(f"{why} ({count})" for why, count in applied.declined.most_common())
    line = f"calls served by our kernels: {served}. Left to the host: {declined}"
    return f"{line}, for {reasons}." if declined else f"{line}."


def _summary(host: str, applied: "Patch", self_conditioning: str) -> str:
    from mlx_commit.integrations.patching.parts import PARTS
    from mlx_commit.integrations.patching.payoff import is_fused

    release = f"{host.replace('_', '-')} {metadata.version(host)}"
    if not is_fused():
        return f"{release} runs its own code: no fused backend is active (see `mlx-commit doctor`)"
    if not applied.models:
        return f"{release} runs its own code: nothing could be patched"
    details = [f"{len(applied.functions)} functions", f"{mlx_commit.active_backend()} backend"]
    if applied.skipped:
        details.insert(1, f"{len(applied.skipped)} skipped")
    if self_conditioning != "exact" and "diffusion_gemma" in applied.models:
        details.append(f"{self_conditioning} self-conditioning")
    titles = ", ".join(PARTS[name].title for name in applied.models)
    return f"patched {release}: {titles} ({', '.join(details)})"
