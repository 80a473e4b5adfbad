"""What programs can depend on: names, arguments, flags, `--json` keys and stored files.

To add what a release's manual shows to the record, run this in a checkout of it:

    python -m tests.released.surface
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from mlx_commit.benchmark import survey, timing
from mlx_commit.benchmark.workloads import on_logits
from mlx_commit.cli.main import build_parser, main
from tests.evaluation.checkpoints import write_causal_model, write_masked_model, write_suite
from tests.integrations import saved_models
from tests.integrations.speech import write_wav
from tests.requirements import require_model

FOLDER = Path(__file__).parent
# Those without `__all__` offer the functions and classes that they define.
MODULES = [
    "mlx_commit",
    *(f"mlx_commit.{name}" for name in ("compat.mk1", "decoding", "evaluation")),
    *(
        f"mlx_commit.integrations.{name}"
        for name in (
            *("audio", "causal", "diffusion_gemma", "families", "grammars", "heads"),
            *("lm_sampler", "masked", "patching", "request", "whisper"),
        )
    ),
]
# The manual calls these classes' methods without naming the classes.
_RETURNED = "CausalLM", "DiffusionLM", "MaskedLM", "Whisper", "Patch", "BatchDecoding"
# Only the loops make these, so the manual shows no call of them.
_NEVER_CALLED = "BatchDecoding", "Decoding", "Step", "TokenView"
# It uses these words, but of other things.
_NAMESAKES = "Sampling.stats", "Sampling.margin"
# Their keys are tensors, or facts of one machine.
_KEYED_BY_DATA = {"bits", "device", "other_backends"}


def parameters(function):
    """Each as its name, its kind, and its default if that is a plain value."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, int | float | str | tuple | None) else "optional"

    try:
        signature = inspect.signature(function)
    except ValueError:  # An exception that adds nothing to its built-in base.
        return []
    return [f"{x.name} {x.kind.name} {default(x.default)}" for x in signature.parameters.values()]


def names():
    """Every public name, with its parameters if it can be called."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        own = [
            name
            for name, x in vars(module).items()
            if name[0] != "_" and getattr(x, "__module__", None) == module.__name__
        ]
        for name in getattr(module, "__all__", own):
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            is_ours = getattr(value, "__module__", "").startswith("mlx_commit")
            is_called = is_ours and callable(value) and name not in _NEVER_CALLED
            found[path] = parameters(value) if is_called else []
            if is_ours and inspect.isclass(value):
                found |= {f"{path}.{member}": x for member, x in _members(value).items()}
    return found


def _members(kind):
    bases = [base for base in kind.__mro__ if base.__module__.startswith("mlx_commit")]
    public = {name for base in bases for name in vars(base) if name[0] != "_" or name == "__call__"}
    if dataclasses.is_dataclass(kind):
        public |= {field.name for field in dataclasses.fields(kind) if field.name[0] != "_"}
    members = {name: getattr(kind, name, None) for name in sorted(public)}
    return {
        name: parameters(x) if inspect.isroutine(x) and callable(x) else []
        for name, x in members.items()
    }


def flags():
    """For each command, its positional arguments and its flags, each with any choices."""
    *_, commands = build_parser()._actions
    return {
        command: sorted(
            f"{flag} {choice}".strip()
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
            for choice in ["", *(action.choices or ())]
        )
        for command, parser in commands.choices.items()
    }


def _commands(folder):
    def causal():
        return write_causal_model(folder / "causal")

    def suite():
        prompts = ["<5> <6> <5>", "<9> <20>", "<30> <31>"]
        return "--suite", write_suite(folder / "suite.jsonl", prompts), "--max-tokens", 4

    return {
        "fill": lambda: ["<5> [MASK]", "--model", write_masked_model(folder / "masked")],
        "generate": lambda: ["<5>", "--model", saved_models.save_llama(folder / "llama"), "-m", 4],
        "transcribe": lambda: [
            write_wav(folder / "silence.wav", np.zeros(1600)),
            *("--model", require_model(saved_models.WHISPER)),
        ],
        "eval": lambda: ["--model", causal(), *suite()],
        "importance": lambda: [causal(), "--budget", "100kb", "--output", folder / "plan.json"],
        "tune": lambda: ["--model", causal(), *suite(), "--trials", 2, "--output", folder / "p"],
        "doctor": list,
        "bench": lambda: ["--seconds", 0.001, "--backend", "cpu"],
    }


def json_keys(command, folder):
    """The path of every key that a command prints."""
    output = io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        mock.patch.object(survey, "workloads", lambda *_: [on_logits("token_stats", 2, 1000)]),
        mock.patch.dict(timing._BANDWIDTH_BYTES, dict.fromkeys(timing._BANDWIDTH_BYTES, 1 << 20)),
    ):
        main([command, *map(str, _commands(folder)[command]()), "--json"])
    return sorted(set(_paths(json.loads(output.getvalue()))))


def _paths(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{prefix}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            if key not in _KEYED_BY_DATA:
                yield from _paths(item, f"{prefix}.{key}")


def recorded():
    sections = {}
    for kind, name, value in map(json.loads, (FOLDER / "surface.jsonl").read_text().splitlines()):
        sections.setdefault(kind, {})[name] = value
    return sections


def shown(names, flags, json_keys):
    """The part of each that the manual's code names, or once did. Any other parameter is None."""
    root = FOLDER.parents[1]
    text = "".join(page.read_text() for page in (root / "README.md", *root.glob("docs/*.md")))
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    words = {"__call__", *_RETURNED, *re.findall(r"\w+|(?<![\w-])--?[a-z][\w-]*", code)}

    def is_shown(path):
        return path not in _NAMESAKES and words.issuperset(re.findall(r"[\w-]+", path))

    def arguments(path, listed):
        known = words | {x.split()[0] for x in before["names"].get(path, ()) if x}
        return [x if x.endswith(" required") or x.split()[0] in known else None for x in listed]

    def by_command(kind, found):
        return {
            command: [x for x in listed if is_shown(x) or x in before[kind].get(command, ())]
            for command, listed in found.items()
        }

    before = recorded()
    return {
        "names": {
            path: arguments(path, listed)
            for path, listed in names.items()
            if is_shown(path.partition(":")[2]) or path in before["names"]
        },
        "flags": by_command("flags", flags),
        "json_keys": by_command("json_keys", json_keys),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        keys = {command: json_keys(command, Path(name)) for command in _commands(Path(name))}
    sections = shown(names(), flags(), keys)
    lines = (json.dumps([kind, *item]) for kind, x in sections.items() for item in x.items())
    (FOLDER / "surface.jsonl").write_text("\n".join(lines) + "\n")
