import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_commit.evaluation.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("150MB", 150_000_000),
        (" 150 mb ", 150_000_000),
        ("150M", 150_000_000),
        ("1.5GiB", 1_610_612_736),
        ("4.1GB", 4_100_000_000),
        (".5kib", 512),
        ("4096", 4096),
        ("12 B", 12),
    ],
)
def test_parse(text, expected):
    assert parse_size(text) == expected


@pytest.mark.parametrize("text", ["", "MB", "-1MB", "1,5GB", "nan", "5 parsecs", "3iB"])
def test_not_a_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**16))
def test_a_printed_size_is_enough_as_a_budget(nbytes):
    assert nbytes <= parse_size(format_size(nbytes)) <= nbytes * 1.1
