import random

import pytest

from mlx_commit.decoding import PromptLookup, Stopping, decode_tokens
from tests.decoding.toys import reciting

SOURCE = tuple(range(100, 160))


@pytest.mark.parametrize(
    ("token_ids", "draft"),
    [
        ((), ()),
        ((1,), ()),
        ((1, 2, 3), ()),
        ((1, 2, 3, 4, 5, 1), (2, 3, 4)),
        ((1, 2, 3, 4, 5, 6, 7, 8, 2, 9, 1, 2), (3, 4, 5, 6)),  # the best, up to max_tokens
        ((1, 2, 6, 7, 1, 3, 4, 5, 1), (3, 4)),  # the latest
    ],
)
def test_the_draft_follows_the_best_match(token_ids, draft):
    assert PromptLookup(max_tokens=4)(token_ids) == draft


@pytest.mark.parametrize(
    ("edited", "resumes_at"),
    [((7,), 11), ((7, 110), 11), ((7, 8), 12), ((112, 113), 14)],
    ids=["replaced", "inserted", "two replaced", "two tokens after a deletion"],
)
def test_guesses_resume_after_an_edit(edited, resumes_at):
    draft = PromptLookup()((*SOURCE, *SOURCE[:10], *edited))
    assert draft[:1] == (SOURCE[resumes_at],)


def test_a_common_token_does_not_hide_a_distant_source():
    filler = [token for other in range(200, 900) for token in (1, other)]
    assert PromptLookup()((5, 6, 1, *SOURCE, *filler, 5, 6, 1))[:5] == SOURCE[:5]


def test_a_replaced_token_costs_one_pass():
    def passes(answer):
        prompt = tuple(range(12))
        model, stopping = reciting(prompt + answer), Stopping(len(answer))
        decoding = decode_tokens(
            model, prompt, stopping, drafter=PromptLookup(), pass_cost=lambda _: 1
        )
        assert decoding.finish().result.token_ids == list(answer)
        return decoding.result.forward_passes

    assert passes((*range(7), 13, *range(8, 12))) == passes(tuple(range(12))) + 1


def test_any_text_gets_a_draft_within_the_limit():
    generator = random.Random(0)
    for _ in range(300):
        text = tuple(generator.choices(range(generator.randint(1, 5)), k=generator.randint(1, 60)))
        assert len(PromptLookup(max_tokens=6)(text)) <= 6
