"""One self-contained HTML page that shows a decode, step by step."""

import html
import math
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from string import Template

from mlx_commit.decoding.results import Result, Step
from mlx_commit.files import write_file

TokenText = Callable[[Sequence[int]], str]

_MAX_LABELLED_POSITIONS = 24  # past this, cells shrink to squares so that the shape shows
_MAX_TITLE_LENGTH = 400
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MOST_HELD_TOKENS = 64
_STOPS = {
    "stop": "end token",
    "length": "last position",
    "loop": "loop guard",
    "grammar": "end of the grammar",
}


def write_trace(
    path: str | Path, result: Result, token_text: TokenText, *, title: str = "", text: str = ""
) -> None:
    """Draw steps by positions, coloured by confidence. `token_text` turns ids into text."""
    positions = max((step.start + len(step.proposal) for step in result.steps), default=0)
    token_ids = {token for step in result.steps for token in step.proposal}
    labels = {token: html.escape(repr(token_text([token]))[1:-1]) for token in token_ids}
    if len(title) > _MAX_TITLE_LENGTH:
        title = title[:_MAX_TITLE_LENGTH] + "\N{HORIZONTAL ELLIPSIS}"
    fixed: set[int] = set()
    rows = []
    for step in result.steps:
        fixed.update(step.start + offset for offset in step.accepted)
        rows.append(_step_row(step, labels, fixed))
    template = resources.files(__package__).joinpath("trace.html").read_text("utf-8")
    page = Template(template).substitute(
        title=html.escape(title),
        text=_coloured(text, result.steps, token_text),
        tokens=len(result.token_ids),
        passes=result.forward_passes,
        layout="labelled" if positions <= _MAX_LABELLED_POSITIONS else "compact",
        steps="\n".join(rows),
    )
    write_file(path, page.encode(errors="replace"))


def _coloured(text: str, steps: Sequence[Step], token_text: TokenText) -> str:
    """Mark what each pass wrote, unless `text` holds more than that, as a filled text does."""
    pieces, spans, held = list[str](), list[str](), list[int]()
    for step in steps:
        held += step.token_ids[: -1 if step.stop_reason == "stop" else None]
        piece = token_text(held) if held else ""
        if piece.endswith(_INCOMPLETE) and len(held) < _MOST_HELD_TOKENS:
            continue  # The pass that completes a character gets it.
        if not pieces and not text.startswith(" "):
            piece = piece.removeprefix(" ")
        if piece:
            kind, count = (
                ("one", "1 token") if step.length == 1 else ("several", f"{step.length} tokens")
            )
            about = f'class="piece {kind}" title="step {step.number}: {count}"'
            pieces.append(piece)
            spans.append(f"<span {about}>{html.escape(piece)}</span>")
        held = []
    rest = token_text(held) if held else ""
    return (
        "".join(spans) + html.escape(rest) if "".join(pieces) + rest == text else html.escape(text)
    )


def _step_row(step: Step, labels: dict[int, str], fixed: set[int]) -> str:
    cells = [
        _cell(step, offset, labels[token], fixed) for offset, token in enumerate(step.proposal)
    ]
    cells.insert(step.length, '<span class="frontier"></span>')
    if step.stop_reason:
        cells.append(f'<span class="stop">{_STOPS[step.stop_reason]}</span>')
    return (
        f'<div class="step {step.reason}" data-step="{step.number}">'
        f'<span class="label">{step.number} <em>{step.reason}</em></span>'
        f'<span class="earlier" style="--count:{step.start}"></span>{"".join(cells)}</div>'
    )


def _cell(step: Step, offset: int, label: str, fixed: set[int]) -> str:
    confidence = step.confidence[offset]
    position = step.start + offset
    state = "committed" if offset < step.length else "fixed" if position in fixed else "open"
    shade, chance = (
        (0.0, "unusable") if math.isnan(confidence) else (confidence, f"{confidence:.1%}")
    )
    return (
        f'<span class="cell {state}" style="--p:{shade:.2f}" '
        f'data-about="position {position + 1}, {chance}, {state}">{label}</span>'
    )
