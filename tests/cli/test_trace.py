import html
import json
import math
import os
import re
import subprocess

import pytest

from mlx_commit.cli.trace import write_trace
from mlx_commit.decoding import Result, Step
from tests.requirements import require_program

TOKENS = ["<script>", "</script>", '"><b>$title', "&amp;", "\x1b\n"]
MARKUP = "</title><script>document.title = 'ran'</script><b>"
RESULT = Result(
    [
        Step(0, 1, 0, (0, 1, 2), (0.25, 0.5, math.nan), (1, 1, 1), (), 0, "wait", None),
        Step(0, 2, 0, (0, 1, 2), (0.25, 0.5, 0.75), (1, 1, 1), (0, 1), 2, "jump", None),
        Step(0, 3, 2, (2, 3, 4), (1.0, 1.0, 1.0), (0, 0, 0), (0, 1, 2), 3, "budget", "stop"),
    ]
)
# Runs after the page's own script: points at each cell, and reports what the browser made of it.
PROBE = """<script>
const cells = [...document.querySelectorAll(".cell")];
const left = (element) => Math.round(element.getBoundingClientRect().left);
document.body.textContent = JSON.stringify({
  title: document.title,
  text: document.getElementById("text").textContent,
  elements: [document.scripts.length, document.querySelectorAll("b").length],
  pointed: cells.map((cell) => {
    cell.dispatchEvent(new PointerEvent("pointerover", { bubbles: true }));
    return document.getElementById("pointer").textContent;
  }),
  lefts: cells.map(left),
  colours: cells.map((cell) => getComputedStyle(cell).backgroundColor),
  frontiers: [...document.querySelectorAll(".frontier")].map(left),
  jumps: document.querySelectorAll(".jump .committed").length,
  stops: [...document.querySelectorAll(".stop")].map((stop) => stop.textContent),
});
</script>"""


@pytest.fixture
def page(tmp_path):
    path = tmp_path / "trace.html"
    write_trace(path, RESULT, lambda ids: TOKENS[ids[0]], title=MARKUP, text=MARKUP)
    return path


def test_the_page_is_self_contained(page):
    assert not re.search(r"src=|href=|url\(|@import|https?:", page.read_text())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<b>é!&", [("several", "1", "&lt;b&gt;"), ("one", "3", "é"), ("several", "4", "!&amp;")]),
        ("<b>é!& and text that no pass wrote", []),
    ],
)
def test_the_text_is_coloured_by_the_pass_that_wrote_it(tmp_path, text, expected):
    tokens, steps, start = [b" <", b"b>", b"\xc3", b"\xa9", b"!", b"&", b"<end>"], [], 0
    for number, length in enumerate([2, 1, 1, 3], 1):
        ids, sure = tuple(range(start, start + length)), (1.0,) * length
        stop = "stop" if number == 4 else None
        steps.append(Step(0, number, start, ids, sure, sure, (), length, "draft", stop))
        start += length

    def token_text(ids):
        return b"".join(tokens[i] for i in ids).decode(errors="replace")

    write_trace(tmp_path / "page", Result(steps), token_text, text=text)
    shown = re.search(r'<p id="text">(.*)</p>', (tmp_path / "page").read_text("utf-8"))[1]
    assert re.findall(r'"piece (\w+)" title="step (\d)[^>]*>([^<]*)', shown) == expected
    assert html.unescape(re.sub("<.*?>", "", shown)) == text


def test_in_a_browser_tokens_stay_text_and_the_marks_are_in_place(page, tmp_path):
    browser = require_program("chromium", "chromium-browser", "google-chrome")
    page.write_text(page.read_text() + PROBE)
    command = [
        browser,
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        page.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))

    assert (seen["title"], seen["text"]) == (f"mlx-commit: {MARKUP}", MARKUP)
    assert seen["elements"] == [2, 0]
    assert seen["pointed"][2:] == [
        '""><b>$title"  step 1, position 3, unusable, open',
        '"<script>"  step 2, position 1, 25.0%, committed',
        '"</script>"  step 2, position 2, 50.0%, committed',
        '""><b>$title"  step 2, position 3, 75.0%, open',
        '""><b>$title"  step 3, position 3, 100.0%, committed',
        '"&amp;"  step 3, position 4, 100.0%, committed',
        '"\\x1b\\n"  step 3, position 5, 100.0%, committed',
    ]
    assert seen["lefts"][2] == seen["lefts"][5] == seen["lefts"][6]
    assert seen["frontiers"][:2] == pytest.approx([seen["lefts"][0], seen["lefts"][5]], abs=2)
    assert len(set(seen["colours"][3:7])) == 4
    assert (seen["jumps"], seen["stops"]) == (2, ["end token"])
