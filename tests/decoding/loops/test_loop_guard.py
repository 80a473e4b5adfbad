import random

import pytest

from mlx_commit.decoding import Stopping
from mlx_commit.decoding.loops.repeats import is_loop, tokens_before_loop


def kept(token_ids, **settings):
    """How many tokens come before the guard trips."""
    stopping = Stopping(**{"max_repeats": "auto"} | settings)
    trips = (i for i, token in enumerate(token_ids) if is_loop(stopping, token_ids[:i], token))
    return next(trips, len(token_ids))


def kept_bytes(text):
    return kept(list(text.encode()), token_text=lambda ids: bytes(ids).decode(errors="replace"))


@pytest.mark.parametrize(
    ("period", "expected"), [(1, 64), (2, 64), (7, 64), (16, 64), (17, 68), (256, 1024)]
)
def test_a_repeating_phrase_is_stopped(period, expected):
    assert kept([1000, 1001, *list(range(period)) * 70]) == 2 + expected


def test_a_phrase_with_repeats_of_its_own_is_stopped():
    assert kept([1, 1, 1, 2, 1, 1, 3] * 30) == 64


def test_a_phrase_that_ends_in_time_is_kept():
    assert kept([1, 2] * 32 + [3] + [1, 2] * 32) == 129


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"| row {i} | | | | | |\n" for i in range(30)),
        "| a | b |\n" + "|---" * 40 + "|\n",
        "| | | | | |\n" * 20,
        "Title\n" + "=" * 120 + "\n",
        "\N{BOX DRAWINGS LIGHT HORIZONTAL}" * 80,
        " " * 100 + "return",
        "[" + "0, " * 64 + "]",
    ],
)
def test_layout_is_let_through(text):
    assert kept_bytes(text) == len(text.encode())


@pytest.mark.parametrize(
    ("phrase", "expected"), [("no, ", 64), ("🙂", 64), ("| ", 256), ("\n", 256)]
)
def test_layout_gets_longer_but_not_for_ever(phrase, expected):
    assert kept_bytes(phrase * 300) == expected


def test_repeatable_ids_pass_only_by_themselves():
    assert kept([0] * 400, repeatable_ids=frozenset({0})) == 400
    assert kept([0, 1] * 200, repeatable_ids=frozenset({0})) == 64


@pytest.mark.parametrize(("limit", "expected"), [(5, 5), (100, 100), (None, 200)])
def test_an_explicit_limit_counts_one_token(limit, expected):
    assert kept([7] * 200, max_repeats=limit) == expected
    assert kept([7, 8] * 100, max_repeats=limit) == 200


def test_an_unknown_limit_is_refused():
    with pytest.raises(ValueError, match="max_repeats"):
        Stopping(max_repeats="five")


def test_the_guard_finds_in_bulk_what_it_finds_token_by_token():
    source, stopping = random.Random(0), Stopping(max_repeats="auto")
    for _ in range(40):
        phrase = source.choices(range(1000), k=source.choice([1, 2, 7, 16, 17, 40, 255, 256]))
        text = source.choices(range(1000), k=source.randint(0, 90))
        text += phrase * (80 // len(phrase) + 5)
        end = count = size = 0
        while count == size:
            size = source.choice([1, 5, 64, 256])
            count = tokens_before_loop(stopping, text[:end], tuple(text[end : end + size]))
            end += count
        assert not any(is_loop(stopping, text[:i], text[i]) for i in range(end - 30, end))
        assert is_loop(stopping, text[:end], text[end])
