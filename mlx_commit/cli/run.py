"""Start a command of mlx-lm or mlx-vlm with our ops under it.

mlx-lm's server, chat and generate also check guesses from each request's own text, where that saves
time. When the command ends, a line says what the guesses and our kernels did.
For example: mlx-commit run mlx_lm.server --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import importlib
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
_DRAFTED = "mlx_lm.server", "mlx_lm.chat", "mlx_lm.generate"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-drafts",
        action="store_true",
        help="write one token in each pass, as mlx-lm does, unless it is given a draft model",
    )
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
    drafts = command.name in _DRAFTED and not args.no_drafts
    with warnings.catch_warnings(record=True) as caught:
        applied = mlx_commit.patch(
            host, self_conditioning=args.self_conditioning, strict=False, drafts=drafts
        )
    for warning in caught:
        note(f"mlx-commit: warning: {warning.message}")
    note(f"mlx-commit: {_summary(host, applied, args.self_conditioning)}")
    if command.name == "mlx_vlm.train":
        note("mlx-commit: cannot help the losses of mlx_vlm.train, only its sampling of rollouts.")

    try:
        with applied, _reporting_on_sigterm(applied), _seeded_by(arguments):
            if command.name.endswith(".server") and {"-h", "--help"}.isdisjoint(arguments):
                _warm_up(applied, args.self_conditioning)
            return _start(main, command.name, arguments)
    finally:
        # `--help` and a usage error have nothing to report.
        if applied.served or applied.declined or not isinstance(sys.exception(), SystemExit):
            note(f"mlx-commit: {_counts(applied)}")


@contextmanager
def _reporting_on_sigterm(applied: "Patch") -> Iterator[None]:
    """The process still ends at once, and as the signal would have ended it."""

    def report(*_: object) -> None:
        note(f"mlx-commit: {_counts(applied)}")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, report)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def _seeded_by(arguments: list[str]) -> Iterator[None]:
    """A run with a seed must repeat, so no clock may size its drafts."""
    from mlx_commit.integrations.patching.lm.serving import Served, serving

    flags = {argument.partition("=")[0] for argument in arguments}
    before = serving.set(Served(is_seeded=not flags.isdisjoint({"--se", "--see", "--seed"})))
    try:
        yield
    finally:
        serving.reset(before)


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
    from mlx_commit.integrations.patching.lm.rows import described

    served, declined = applied.served.total(), applied.declined.total()
    reasons = "; ".join(f"{why} ({count})" for why, count in applied.declined.most_common())
    line = f"calls served by our kernels: {served}. Left to the host: {declined}"
    line = f"{line}, for {reasons}." if declined else f"{line}."
    return f"{line} In all, {described(applied.drafted)}." if applied.drafted else line


def _summary(host: str, applied: "Patch", self_conditioning: str) -> str:
    from mlx_commit.integrations.patching.parts import DRAFTS, PARTS
    from mlx_commit.integrations.patching.payoff import is_fused

    release = f"{host.replace('_', '-')} {metadata.version(host)}"
    if not applied.models:
        return f"{release} runs its own code: nothing could be patched"
    has_drafts = any(hook.name in applied.functions for hook in DRAFTS)
    if not is_fused():
        code = "its own code, with our drafts" if has_drafts else "its own code"
        return f"{release} runs {code}: no fused backend is active (see `mlx-commit doctor`)"
    details = [f"{len(applied.functions)} functions", f"{mlx_commit.active_backend()} backend"]
    if applied.skipped:
        details.insert(1, f"{len(applied.skipped)} skipped")
    if self_conditioning != "exact" and "diffusion_gemma" in applied.models:
        details.append(f"{self_conditioning} self-conditioning")
    titles = ", ".join(PARTS[name].title for name in applied.models)
    return f"patched {release}: {titles}{', with drafts' * has_drafts} ({', '.join(details)})"
