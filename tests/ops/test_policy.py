"""``CommitPolicy`` and its file."""

import dataclasses
import inspect
import json

import numpy as np
import pytest

from mlx_commit import CommitPolicy, fused_commit_confidence

UNUSUAL = CommitPolicy(0.1, 1.5, 3, 0.0, None, (106, 1), 1e-4, 0.5, 1.0, 40, 0.05, 0.9)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.json"


def test_defaults():
    keywords = inspect.signature(fused_commit_confidence).parameters
    settings = keywords.keys() - {"stream", "vocab_size"}
    assert dataclasses.asdict(CommitPolicy()) == {
        **{name: p.default for name, p in list(keywords.items())[2:] if name in settings},
        "failure_budget": 0.2,
        "jump_failure_budget": 2.0,
        "stagnation_threshold": 12,
        "min_progress": 0.005,
        "max_ponder_steps": 64,
        "stop_token_ids": (),
        "progress_resets_stagnation": False,
    }


def test_a_policy_is_frozen_and_hashable_whatever_it_was_made_from():
    policy = CommitPolicy(stop_token_ids=[106, 1])
    assert {policy} == {CommitPolicy(stop_token_ids=np.array([106, 1]), top_k=None)}
    assert CommitPolicy(stop_token_ids=7).stop_token_ids == (7,)
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.failure_budget = 1


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("failure_budget", [0, -1, np.nan, np.inf, "0.2", None, True]),
        ("jump_failure_budget", [0, np.nan]),
        ("progress_resets_stagnation", [1, "false", None]),
        ("stagnation_threshold", [-1, 1.5, None]),
        ("min_progress", [-0.1, np.nan]),
        ("max_ponder_steps", [-1, 2.5]),
        ("stop_token_ids", ["</s>", [1.5], [[1]], None]),
        ("eps", [0, 0.6]),
        ("entropy_weight", [-1, np.inf]),
        ("confidence_power", [0, np.nan]),
        ("top_k", [-1, 0.5]),
        ("min_p", [-0.1, 1.1]),
        ("target_confidence", [-0.1, 1.1]),
    ],
)
def test_an_invalid_setting_is_named(name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            CommitPolicy(**{name: value})


def test_a_saved_policy_loads_equal(path):
    from_numpy = CommitPolicy(np.float32(0.25), stagnation_threshold=np.int64(3))
    for policy in (CommitPolicy(), UNUSUAL, from_numpy):
        policy.save(path)
        assert CommitPolicy.load(str(path)) == policy
    assert json.loads(path.read_text())["version"] == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it(path, encoding):
    path.write_bytes('\r\n{\r\n"version": 1,\r\n\r\n"top_k": 5\r\n}\r\n'.encode(encoding))
    assert CommitPolicy.load(path) == CommitPolicy(top_k=5)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b'{"version": 1, "budget": 0.3}', "unknown key 'budget'"),
        (b'{"version": 1, "\\u001b[2J": 0}', r"unknown key '\\x1b\[2J'"),
        (b'{"version": 2, "budget": 0.3}', "version is 2"),
        (b'{"version": "1"}', "version is '1'"),
        (b'{"top_k": 3}', "no version"),
        (b'{"version": 1, "top_k": 3, "top_k": 4}', "'top_k' is given twice"),
        (b'{"version": 1, "failure_budget": NaN}', "failure_budget"),
        (b'{"version": 1, "failure_budget": "0.2"}', "failure_budget"),
        (b'{"version": 1, "failure_budget": 1' + b"0" * 400 + b"}", "failure_budget"),
        (b'{"version": 1, "stop_token_ids": {"1": 2}}', "stop_token_ids"),
        (b'{"version": 1,', "line 1"),
        (b"[1]", "one JSON object"),
        (b"", "line 1"),
        (b"\xff\x00\x80", "decode"),
        (b"[" * 100_000, "recursion|Stack overflow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_path_and_the_cause(path, content, complaint):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=complaint) as raised:
        CommitPolicy.load(path)
    assert str(path) in str(raised.value)


def test_a_missing_file(path):
    with pytest.raises(FileNotFoundError):
        CommitPolicy.load(path)


@pytest.mark.parametrize("mk1", [False, True])
def test_the_mk1_rule_is_written_only_where_it_is_on(path, mk1):
    policy = CommitPolicy(progress_resets_stagnation=mk1)
    policy.save(path)
    assert CommitPolicy.load(path) == policy
    assert ("progress_resets_stagnation" in path.read_text()) == mk1
