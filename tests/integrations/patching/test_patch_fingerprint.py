import pytest

from mlx_commit.integrations.patching.fingerprint import fingerprint_source

SOURCE = """\
def pick(x, k=None, *, axis=-1):
    if k is None:
        raise ValueError(f"no k for {x!r}")
    return top(x, [k, 0], {"axis": axis, **rest})
"""

RESTYLED_METHOD = '''\
    def pick(
        x: "Array", k: int | None = None, *, axis: int = -1
    ) -> "Array":
        """Now with a docstring."""
# A comment in the first column.
        if (k is None):  # Another.

            raise ValueError(f'no k for {x!r}')
        return top(x, [k, 0x0,], {u'axis': axis, **rest})
'''


def test_comments_docstrings_annotations_and_layout_do_not_count():
    assert fingerprint_source(RESTYLED_METHOD) == fingerprint_source(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("k=None", "k=0"),
        ("k=None, *,", "k=None,"),
        ("is None", "is not None"),
        ("[k, 0]", "[k, 1]"),
        ("[k, 0]", "[k, 0.0]"),
        ("[k, 0]", "[k, False]"),
        ("[k, 0]", "[k, None]"),
        ("[k, 0]", "[0, k]"),
        ("    return", "        return"),
        ("def pick", "@staticmethod\ndef pick"),
    ],
)
def test_any_change_of_meaning_counts(old, new):
    assert fingerprint_source(SOURCE.replace(old, new)) != fingerprint_source(SOURCE)


def test_the_digest_is_the_same_on_every_python():
    assert fingerprint_source(SOURCE) == "0fdd5ac64ade9155"
