"""Every Python block of the manual runs. A page's blocks share one namespace, in order."""

import re
from itertools import accumulate
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_commit import fused_commit_failure_rate, token_stats
from mlx_commit.integrations.patching import unpatch
from tests.integrations import saved_models

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SIMULATOR = ROOT / "tests/metal_sim/README.md"
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), SIMULATOR)
    if BLOCK.search(page.read_text(encoding="utf-8"))
]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A tiny model's folder for each model that a block loads: the real ones take minutes."""
    folder = tmp_path_factory.mktemp
    return {
        saved_models.SMOLLM: saved_models.save_llama(
            folder("llama"), hidden_size=64, max_position_embeddings=512
        ),
        saved_models.MODERNBERT: saved_models.save_bert(folder("bert")),
        "path/to/diffusion-gemma": saved_models.save_diffusion_gemma(folder("gemma")),
    }


def run(page, stand_ins=None):
    """The names that the page's blocks define."""
    text = page.read_text(encoding="utf-8")
    for name, folder in (stand_ins or {}).items():
        text = text.replace(name, str(folder))
    names = {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # Tracebacks give the page's lines.
        exec(compile(padding + block[1], page, "exec"), names)
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_blocks_run(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Some blocks save files.
    try:
        run(page, stand_ins)
    finally:
        unpatch()


def test_the_rule_in_the_reference_accepts_four_positions():
    assert run(ROOT / "docs/ops.md")["accepted"].sum().item() == 4


def test_the_figure_shows_the_risks_of_the_overviews_example():
    names = run(ROOT / "docs/overview.md")
    expected = []
    for confidences in names["first"], names["later"], names["later"]:
        stats = token_stats(mx.log(mx.array([[p, 1 - p] for p in confidences])), temperature=0)
        risks = fused_commit_failure_rate(stats.sampled_confidence, stats.entropy).tolist()
        for risk, total in zip(risks, accumulate(risks), strict=True):
            expected += f"{risk:.2f}", f"{total:.2f}"
    figure = (ROOT / "docs/images/overview.svg").read_text(encoding="utf-8")
    assert re.findall(r">(\d\.\d\d)<", figure) == expected


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings)}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text(encoding="utf-8")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, link)
