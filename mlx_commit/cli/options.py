"""Arguments that several commands share."""

import argparse
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from mlx_commit import (
    AcceptanceRule,
    CommitPolicy,
    CumulativeProduct,
    EntropyBound,
    Factor,
    Threshold,
    TopK,
)
from mlx_commit.decoding import Commit, ModelDrafter, PromptLookup, Sampling
from mlx_commit.decoding.settings import MaxRepeats
from mlx_commit.integrations.request import Mode

# About four million tokens.
MAX_TEXT_CHARACTERS = 16_000_000
TEXT_HELP = (
    f"or - for UTF-8 on standard input; at most {MAX_TEXT_CHARACTERS:,} characters, "
    "and 64 for each token of the model's context"
)

_RULES: dict[str, Callable[..., AcceptanceRule]] = {
    "threshold": lambda value=0.9: Threshold(float(value)),
    "entropy-bound": lambda value=0.1: EntropyBound(float(value)),
    "factor": lambda value=1.0: Factor(float(value)),
    "cumulative-product": lambda value=0.9: CumulativeProduct(float(value)),
    "top-k": lambda value=1: TopK(int(value)),
    "top-k-margin": lambda value=1: TopK(int(value), by="margin"),
    "top-k-entropy": lambda value=1: TopK(int(value), by="entropy"),
}
_BUDGET_FIELDS = {
    "failure_budget": (float, "risk that a normal commit may add up to"),
    "jump_failure_budget": (float, "risk that a forced jump may add up to"),
    "entropy_weight": (float, "how much spread-out alternatives lower a confidence"),
    "confidence_power": (float, "exponent on the confidence"),
    "target_confidence": (float, "a probability that should just fit the budget"),
}
_WAITING_FIELDS = {
    "stagnation_threshold": (int, "idle steps before a row that makes no progress jumps"),
    "min_progress": (float, "the fall in risk that counts as progress"),
    "max_ponder_steps": (int, "idle steps before a row jumps regardless"),
}


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def add_model_argument(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--model", default=default, help="a hub name or a folder (default: %(default)s)"
    )
    add_trust_argument(parser)


def add_trust_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-remote-code",
        action="store_true",
        help="run Python code that comes with the model, such as a custom tokenizer",
    )


def add_self_conditioning_argument(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--self-conditioning",
        choices=("exact", "sparse"),
        default="exact",
        help=f"for DiffusionGemma: {purpose} (default: %(default)s)",
    )


def check_self_conditioning(args: argparse.Namespace) -> None:
    """Refuse `--self-conditioning sparse` for another kind of model, before it is fetched."""
    if args.self_conditioning != "exact":
        from mlx_commit.integrations.families import family_of

        if not family_of(args.model).has_self_conditioning:
            raise ValueError(f"--self-conditioning is for DiffusionGemma; {args.model} has none")


def add_draft_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("drafts, for a causal model")
    group.add_argument(
        "--draft-model",
        metavar="MODEL",
        help="a smaller model with the same tokenizer, to draft in place of prompt lookup",
    )
    group.add_argument(
        "--num-draft-tokens",
        type=positive_int,
        metavar="N",
        help=f"the longest draft (default: {PromptLookup.max_tokens}, "
        f"or {ModelDrafter.max_tokens} with --draft-model)",
    )


def mode_from(args: argparse.Namespace) -> Mode | None:
    """The mode that `--mode` asks for, or that `--draft-model` implies."""
    if args.draft_model and args.mode not in (None, "draft"):
        raise ValueError(f"--draft-model needs --mode draft, not --mode {args.mode}")
    mode: Mode | None = "draft" if args.draft_model else args.mode
    return mode


def drafter_from(args: argparse.Namespace, target: str) -> ModelDrafter | None:
    """Load `--draft-model`. Call it first, so that a wrong tokenizer costs no wait for weights."""
    if not args.draft_model:
        return None
    from mlx_commit.integrations.causal import load_draft_model

    lm = load_draft_model(args.draft_model, target, trust_remote_code=args.trust_remote_code)
    return lm.drafter(args.num_draft_tokens or ModelDrafter.max_tokens)


def add_commit_arguments(parser: argparse.ArgumentParser, *, waiting: bool = True) -> None:
    """Add `--policy`, its flags and `--rule`. `waiting` includes the flags for idle steps."""
    group = parser.add_argument_group(
        "what a step of a canvas or a block commits",
        "Without --mode, a policy's flags choose the canvas. So does a rule, unless the model "
        "decodes in blocks. Only diffusion models have idle steps.",
    )
    group.add_argument(
        "--policy", metavar="FILE", help="a saved policy, as `tune` writes; flags override it"
    )
    defaults = CommitPolicy()
    for name, (kind, meaning) in (_BUDGET_FIELDS | (_WAITING_FIELDS if waiting else {})).items():
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=kind,
            metavar="N",
            help=f"{meaning} (default: {getattr(defaults, name)})",
        )
    group.add_argument(
        "--rule",
        type=_parse_rule,
        metavar="NAME[:VALUE]",
        help=f"an acceptance rule in place of the policy: {', '.join(_RULES)}. The value is "
        "by default 0.9 for a threshold or a product, 0.1 for the bound, and otherwise 1",
    )


def commit_from(args: argparse.Namespace) -> Commit | None:
    """The policy or rule that the arguments ask for, if they ask for any."""
    fields = {name: getattr(args, name, None) for name in _BUDGET_FIELDS | _WAITING_FIELDS}
    overrides: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
    rule: AcceptanceRule | None = args.rule
    if args.policy is None and not overrides:
        return rule
    if rule is not None:
        raise ValueError("--rule replaces the policy; drop either it or the policy's flags")
    policy = CommitPolicy() if args.policy is None else CommitPolicy.load(args.policy)
    return dataclasses.replace(policy, **overrides)


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "sampling",
        "The filters apply after the temperature, and 0 turns one off. They change which token is "
        "drawn, but cannot make a guess look sure.",
    )
    group.add_argument("--temp", type=float, default=0.0, help="temperature (default: 0, greedy)")
    group.add_argument("--top-p", type=float, help="keep the likeliest tokens up to this mass")
    group.add_argument("--top-k", type=int, help="keep this many of the likeliest tokens")
    group.add_argument("--min-p", type=float, help="drop tokens below this share of the best")
    group.add_argument(
        "--score-temp",
        type=float,
        metavar="N",
        help="judge confidence at this multiple of the model's own temperature, "
        "whatever --temp is; below 1, a pass commits more (default: 1)",
    )
    group.add_argument("--seed", type=int, help="makes sampling repeatable")


def add_repetition_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("repetition")
    group.add_argument(
        "--repetition-penalty", type=float, metavar="N", help="lowers recent tokens (default: off)"
    )
    group.add_argument(
        "--repetition-context-size",
        type=positive_int,
        default=Sampling.repetition_window,
        metavar="N",
        help="how many tokens count as recent (default: %(default)s)",
    )
    group.add_argument(
        "--max-repeats",
        type=_parse_max_repeats,
        metavar="N",
        help="the loop guard: auto stops a phrase that keeps repeating, N stops before a token "
        "other than a digit comes more than N times in a row, and 0 is off (default: off)",
    )


def sampling_from(args: argparse.Namespace) -> Sampling:
    """The settings from whichever of the sampling and repetition arguments a command has."""
    flags = {
        "temp": "temperature",
        "top_p": "top_p",
        "top_k": "top_k",
        "min_p": "min_p",
        "seed": "seed",
        "score_temp": "score_temperature",
        "repetition_penalty": "repetition_penalty",
        "repetition_context_size": "repetition_window",
    }
    settings = {name: vars(args)[flag] for flag, name in flags.items() if flag in args}
    for name in ("top_p", "repetition_penalty"):
        if settings.get(name) == 0:  # off, as in mlx-lm
            del settings[name]
    return Sampling(**settings)


def read_text(argument: str, *, keep_line_end: bool = False, keep_crlf: bool = False) -> str:
    """A text argument, or for `-` standard input, by default without its last line end."""
    if argument != "-":
        return checked_text(argument)
    if sys.stdin is None:
        raise ValueError("standard input is closed; give the text as an argument")
    with open(
        sys.stdin.fileno(),
        encoding="utf-8-sig",
        errors="surrogateescape",
        newline="" if keep_crlf else None,
        closefd=False,
    ) as stream:
        text = checked_text(stream.read(MAX_TEXT_CHARACTERS + 1))
    return text if keep_line_end else text.removesuffix("\n")


def checked_text(text: str) -> str:
    """`text`, unless it is too long or came from bytes that are not UTF-8."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ValueError(
            f"the text is too long, with more than {MAX_TEXT_CHARACTERS:,} characters; shorten it"
        )
    try:
        text.encode()
    except UnicodeError as error:
        raise ValueError("the text is not valid UTF-8; convert it first") from error
    return text


def _parse_max_repeats(text: str) -> MaxRepeats:
    if text == "auto":
        return "auto"
    return None if text == "0" else positive_int(text)


def _parse_rule(text: str) -> AcceptanceRule:
    name, *value = text.split(":", 1)
    if name not in _RULES:
        raise argparse.ArgumentTypeError(f"unknown rule {name!r}; choose from {', '.join(_RULES)}")
    try:
        return _RULES[name](*value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text}: {error}") from error
