import math

import pytest

from mlx_commit import CommitPolicy
from mlx_commit.evaluation import Decoder, EvalInterrupt, Prompt, evaluate, evaluate_all
from tests.evaluation.checkpoints import word_tokenizer
from tests.evaluation.scripted import (
    VOCAB,
    counting_causal_lm,
    counting_masked_lm,
    holes_prompt,
)

PROMPTS = [Prompt("long", "<10>"), Prompt("short", "<16>", level=4), Prompt("empty", "<20>")]
REFERENCE = Decoder(counting_causal_lm())
UNUSABLE = {15: lambda: [math.nan] * VOCAB}


def interrupt():
    raise KeyboardInterrupt


def test_stopping_early_earns_nothing():
    report = evaluate(PROMPTS, REFERENCE, Decoder(counting_causal_lm(last=14)))
    long, short, empty = report.results
    assert long.reference.token_ids == list(range(11, 21))
    assert long.candidate.text == "<11> <12> <13> <14>"
    assert (long.token_match, long.first_divergence, long.passed) == (0.4, 4, False)
    assert (long.reference.passes, long.candidate.passes) == (11, 5)
    assert (short.token_match, empty.token_match) == (0, 1)
    assert (report.verdict, report.partial) == ("insufficient", False)


def test_a_masked_model_under_two_policies():
    reference = Decoder(counting_masked_lm())
    candidates = [reference.under(CommitPolicy(failure_budget=budget)) for budget in (1.2, 99)]
    careful, hasty = (r.results[0] for r in evaluate_all([holes_prompt(10)], reference, candidates))
    assert careful.reference.token_ids == [11, 13, 15, 17, 19, 21, 23, 24]
    assert (careful.reference.passes, careful.candidate.passes, careful.token_match) == (8, 2, 1)
    assert (hasty.candidate.passes, hasty.token_match, hasty.first_divergence) == (1, 7 / 8, 7)
    assert len(reference.lm.module.calls) == 8 + 2 + 1


def test_an_interrupt_keeps_the_finished_prompts():
    candidate = Decoder(counting_causal_lm(exceptions={10: interrupt}))
    with pytest.raises(EvalInterrupt) as caught:
        evaluate(PROMPTS[::-1], REFERENCE, candidate)
    (report,) = caught.value.reports
    assert [result.prompt.id for result in report.results] == ["empty", "short"]
    assert report.partial
    with pytest.raises(KeyboardInterrupt) as caught:
        evaluate(PROMPTS, REFERENCE, candidate)
    assert not isinstance(caught.value, EvalInterrupt)


def test_unusable_logits_fail_the_prompt_and_not_the_run():
    broken = Decoder(counting_causal_lm(exceptions=UNUSABLE))
    long, short, _ = evaluate(PROMPTS, REFERENCE, broken).results
    assert "unusable" in long.candidate.error
    assert (long.token_match, long.passed, short.passed) == (0.5, False, True)
    with pytest.raises(ValueError, match="reference fails on prompt long"):
        evaluate(PROMPTS, broken, REFERENCE)


def test_a_bad_prompt_is_refused_before_any_pass():
    decoder = Decoder(counting_masked_lm())
    with pytest.raises(ValueError, match=r"Prompt plain: .*no mask"):
        evaluate([holes_prompt(10), Prompt("plain", "<5>")], decoder, decoder)
    assert decoder.lm.module.calls == []
    with pytest.raises(ValueError, match="no prompts"):
        evaluate([], decoder, decoder)


def test_candidates_that_cannot_be_compared():
    with pytest.raises(ValueError, match="same kind"):
        evaluate(PROMPTS, REFERENCE, Decoder(counting_masked_lm()))
    other = counting_causal_lm()
    other.tokenizer = word_tokenizer(50)
    with pytest.raises(ValueError, match="vocabulary differs"):
        evaluate(PROMPTS, REFERENCE, Decoder(other))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "draft"}, "needs a causal model"),
        ({"mode": "fast"}, "must be greedy"),
        ({"commit": CommitPolicy()}, "needs the canvas mode"),
    ],
)
def test_modes_that_do_not_fit(settings, message):
    with pytest.raises(ValueError, match=message):
        Decoder(counting_masked_lm(), **settings)
