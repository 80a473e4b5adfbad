"""Fused commit kernels for parallel decoding on MLX."""

import argparse
import importlib
import io
import os
import sys
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from mlx_commit import __version__
from mlx_commit.cli.terminal import note

_PROGRAM = "mlx-commit"
_COMMANDS = (
    "fill",
    "generate",
    "transcribe",
    "run",
    "eval",
    "importance",
    "tune",
    "doctor",
    "bench",
)


class _OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse takes a text such as "-[MASK]" for a flag, and then misses the text.
        if message.endswith(("required: text", "--prompt/-p is required", "required: audio")):
            message += "; if it starts with a dash, put -- before it"
        note(f"{self.prog}: error: {message} (see `{self.prog} --help`)")
        self.exit(2)


def build_parser(names: Sequence[str] = _COMMANDS) -> argparse.ArgumentParser:
    parser = _OneLineParser(prog=_PROGRAM, description=__doc__)
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names:
        module = importlib.import_module(f"mlx_commit.cli.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            # Left to itself, argparse would run the paragraphs together.
            description="\n\n".join(map(textwrap.fill, description.split("\n\n"))),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. What a user can fix is reported in one line."""
    argv = sys.argv[1:] if argv is None else argv
    # Only the help needs every command's module.
    args = build_parser(argv[:1] if argv and argv[0] in _COMMANDS else _COMMANDS).parse_args(argv)
    # The hosts' advice, such as that PyTorch is missing, does not apply to us.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # What the terminal's encoding cannot hold is printed as an escape, as on standard error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        note(f"{_PROGRAM}: interrupted")
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ImportError as error:
        extra = "plot" if error.name == "matplotlib" else "models"
        note(f'{_PROGRAM}: error: {error}; install the {extra} extra: pip install ".[{extra}]"')
        return 1
    except (ValueError, OSError, RuntimeError) as error:  # the last: a device that cannot run it
        message = str(error).replace("set trust_remote_code", "pass --trust-remote-code")
        note(f"{_PROGRAM}: error: {message}")
        return 1
    return status
