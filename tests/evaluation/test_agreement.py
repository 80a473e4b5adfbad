import pytest

from mlx_commit.evaluation.agreement import (
    Decoded,
    EvalReport,
    PromptResult,
    first_divergence,
    token_match,
    verdict,
)
from mlx_commit.evaluation.suites import Prompt


@pytest.mark.parametrize(
    ("a", "b", "match", "divergence"),
    [
        ([], [], 1, None),
        ([1, 2], [1, 2], 1, None),
        ([1, 2], [], 0, 0),
        ([1, 2, 3, 4], [1], 0.25, 1),
        ([1, 2, 3, 4], [1, 9, 3, 4], 0.75, 1),
        ([1, 2, 3], [0, 1, 2, 3], 0, 0),
    ],
)
def test_match_and_divergence(a, b, match, divergence):
    assert token_match(a, b) == token_match(b, a) == match
    assert first_divergence(a, b) == first_divergence(b, a) == divergence


def result(level, matching, length=100, error=None):
    reference = Decoded([1] * length, "", length, 2.0)
    candidate = Decoded([1] * matching + [0] * (length - matching), "", 3, 0.5, error)
    return PromptResult(Prompt("p", "text", level), reference, candidate)


@pytest.mark.parametrize(("level", "percent"), [(1, 50), (2, 40), (3, 30), (4, 25), (5, 20)])
def test_pass_marks(level, percent):
    assert result(level, percent).passed
    assert not result(level, percent - 1).passed


def test_a_decode_that_broke_off_fails():
    assert not result(1, 99, error="unusable logits").passed


def test_verdicts():
    words = [verdict(passed / 100) for passed in (100, 95, 94, 80, 79, 50, 49, 0)]
    assert words == ["excellent"] * 2 + ["good"] * 2 + ["marginal"] * 2 + ["insufficient"] * 2


def test_report():
    report = EvalReport([result(3, 1, 4), result(1, 10, 10), result(3, 1, 2)], planned=4).to_dict()
    assert report["token_match"] == pytest.approx((0.25 + 1 + 0.5) / 3)
    assert (report["pass_rate"], report["verdict"], report["partial"]) == (2 / 3, "marginal", True)
    assert report["reference"] == {"tokens": 16, "passes": 16, "seconds": 6.0}
    assert report["candidate"] == {"tokens": 16, "passes": 9, "seconds": 1.5}
    levels = [(part["level"], part["token_match"], part["pass_rate"]) for part in report["levels"]]
    assert levels == [(1, 1, 1), (3, 0.375, 0.5)]
    assert [prompt["first_divergence"] for prompt in report["prompts"]] == [1, None, 1]
