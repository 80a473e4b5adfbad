"""Prompt suites: the shipped ones, and JSON Lines files."""

import dataclasses
import difflib
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from mlx_commit.files import read_file, without_repeats

# The token match at which a prompt of each level passes.
PASS_MARKS = {1: 0.50, 2: 0.40, 3: 0.30, 4: 0.25, 5: 0.20}
SHIPPED_SUITES = ("coding", "infilling")
MAX_SUITE_BYTES = 64 << 20
_LEVEL_SPELLINGS = {str(kind(level)): level for level in PASS_MARKS for kind in (int, float)}


@dataclasses.dataclass(frozen=True)
class Prompt:
    id: str
    text: str
    level: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise ValueError("'prompt' must be a string with some text in it.")
        if self.text.encode(errors="replace").decode() != self.text:
            raise ValueError("'prompt' holds half of a surrogate pair, which is not text.")
        if type(self.level) is not int or self.level not in PASS_MARKS:
            raise ValueError(f"'level' must be a whole number from 1 to 5, not {self.level!r}.")


def load_suite(suite: str | Path, levels: Collection[int] | None = None) -> list[Prompt]:
    """The prompts of `"coding"`, `"infilling"` or a JSON Lines file, at the given levels."""
    shipped = Path(__file__).with_name("data") / f"{suite}.jsonl"
    path = shipped if suite in SHIPPED_SUITES else Path(suite)
    try:
        content = read_file(path, MAX_SUITE_BYTES)
    except ValueError as error:
        raise ValueError(f"Cannot read the suite in {suite}: {error}") from None
    prompts: dict[str, Prompt] = {}
    for number, line in enumerate(content.splitlines(), start=1):
        try:
            if text := line.decode("utf-8-sig").strip():
                prompt = _parse_prompt(text, default_id=f"line-{number}")
                if prompts.setdefault(prompt.id, prompt) is not prompt:
                    raise ValueError(f"the id {prompt.id!r} is used twice.")
        except UnicodeDecodeError:
            raise ValueError(f"{suite}, line {number}: not UTF-8. Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{suite}, line {number}: {error}") from None
    chosen = [prompt for prompt in prompts.values() if levels is None or prompt.level in levels]
    if not chosen:
        where = f" at levels {sorted(levels)}" if prompts and levels is not None else ""
        raise ValueError(f"{suite} has no prompts{where}.")
    return chosen


def split_suite(prompts: Sequence[Prompt]) -> tuple[list[Prompt], list[Prompt]]:
    """A half to tune on and a half to report on, each with its share of every level."""
    if len(prompts) < 2:
        raise ValueError("Tuning needs at least two prompts: one to tune on and one to report on.")
    ordered = sorted(prompts, key=lambda prompt: prompt.level)
    return ordered[::2], ordered[1::2]


def _parse_prompt(line: str, default_id: str) -> Prompt:
    try:
        fields = json.loads(line, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON at column {error.colno} ({error.msg}). Put one object on each line."
        ) from None
    if not isinstance(fields, dict) or "prompt" not in fields:
        raise ValueError('expected an object such as {"prompt": "...", "level": 1}.')
    # Other keys are the user's own, but a misspelt level must not pass for level 1.
    near = difflib.get_close_matches("level", [key.lower() for key in fields], cutoff=0.75)
    if near and "level" not in fields:
        raise ValueError(f"a key looks like a misspelt 'level': one of {', '.join(fields)}.")
    level: Any = fields.get("level", 1)
    level = _LEVEL_SPELLINGS.get(str(level), level)
    return Prompt(str(fields.get("id", default_id)), fields["prompt"], level)
