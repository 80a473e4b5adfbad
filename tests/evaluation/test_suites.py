import collections

import pytest

from mlx_commit.evaluation.suites import Prompt, load_suite, split_suite

CLEAN = '{"prompt": "caf\u00e9\u2028x", "level": 2, "id": "a"}\n{"prompt": "two", "id": 7}\n'


@pytest.mark.parametrize("name", ["coding", "infilling"])
def test_shipped_suites(name):
    prompts = load_suite(name)
    assert collections.Counter(p.level for p in prompts) == dict.fromkeys(range(1, 6), 4)
    assert all(("[MASK]" in p.text) == (name == "infilling") for p in prompts)
    assert [p.level for p in load_suite(name, levels={1, 5})] == [1] * 4 + [5] * 4


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n \n"),
        CLEAN[:-1],
        CLEAN.replace(": 2,", ": 2.0,"),
        CLEAN.replace(": 2,", ': "2",'),
        CLEAN.replace("7}", '7, "label": "mine"}'),
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    (tmp_path / "suite").write_bytes(text.encode())
    assert load_suite(tmp_path / "suite") == [
        Prompt("a", "caf\u00e9\u2028x", 2),
        Prompt("7", "two"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "x",}', "not JSON"),
        (b'"x"', "expected an object"),
        (b'{"text": "x"}', "expected an object"),
        (b'{"prompt": " "}', "'prompt' must be"),
        (b'{"prompt": 3}', "'prompt' must be"),
        (b'{"prompt": "\\ud83d"}', "'prompt' holds half"),
        (b'{"prompt": "x", "level": 6}', "'level' must be"),
        (b'{"prompt": "x", "level": true}', "'level' must be"),
        (b'{"prompt": "x", "levle": 2}', "a key looks like a misspelt 'level'"),
        (b'{"prompt": "x", "id": "line-1"}', "the id 'line-1' is used twice"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "suite").write_bytes(b'{"prompt": "fine"}\n\n' + line)
    with pytest.raises(ValueError, match=f"line 3: {message}"):
        load_suite(tmp_path / "suite")


def test_no_prompts(tmp_path):
    (tmp_path / "suite").write_text("\n")
    with pytest.raises(ValueError, match="has no prompts"):
        load_suite(tmp_path / "suite")
    (tmp_path / "suite").write_text(CLEAN, encoding="utf-8")
    with pytest.raises(ValueError, match=r"no prompts at levels \[4\]"):
        load_suite(tmp_path / "suite", levels=[4])


def test_split_is_disjoint_and_even_by_level():
    prompts = load_suite("infilling")
    tuning, held_out = split_suite(prompts)
    assert sorted(p.id for p in tuning + held_out) == sorted(p.id for p in prompts)
    assert [p.level for p in tuning] == [p.level for p in held_out]
    with pytest.raises(ValueError, match="at least two"):
        split_suite(prompts[:1])
