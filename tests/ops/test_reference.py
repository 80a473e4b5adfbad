"""The API reference leaves nothing out. tests/test_docs.py runs its Python."""

import re
from pathlib import Path

import mlx_commit
from mlx_commit import CommitPolicy

PAGE = (Path(__file__).parents[2] / "docs" / "ops.md").read_text(encoding="utf-8")


def test_the_policy_file_loads(tmp_path):
    (text,) = re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "policy.json").write_text(text)
    assert CommitPolicy.load(tmp_path / "policy.json") != CommitPolicy()


def test_every_function_class_and_setting_is_mentioned():
    exported = [name for name in mlx_commit.__all__ if not name.isupper() and name != "patch"]
    assert [name for name in (*exported, *vars(CommitPolicy())) if name not in PAGE] == []
