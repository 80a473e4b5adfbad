"""What the manuals up to 0.2.0 have shown still works, and the files of 0.1.0 still open."""

import json

import pytest

from mlx_commit import CommitPolicy
from mlx_commit.evaluation import PrecisionPlan

from . import surface

RECORDED = surface.recorded()
POLICY = {
    "failure_budget": 0.3,
    "jump_failure_budget": 1.5,
    "stagnation_threshold": 7,
    "min_progress": 0.01,
    "max_ponder_steps": None,
    "stop_token_ids": (106, 1),
    "eps": 1e-5,
    "entropy_weight": 0.5,
    "confidence_power": 3.0,
    "top_k": 40,
    "min_p": 0.05,
    "target_confidence": 0.8,
}


def breaks(path, released, current):
    """How a call that fitted the released parameters could fail or change now."""
    current = [x.split(" ", 2) for x in current]
    known = {name: (place, kind, default) for place, (name, kind, default) in enumerate(current)}
    for place, parameter in enumerate(released):
        if parameter is None:
            continue
        name, kind, default = parameter.split(" ", 2)
        if name not in known:
            yield f"{path} has lost {name}"
            continue
        new_place, new_kind, new_default = known.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{path} takes {name} in another way"
        if kind.startswith("POSITIONAL") and new_place != place:
            yield f"{path} has moved {name}"
        if default not in ("required", new_default):
            yield f"{path} has changed the default of {name}"
    for name, (_, kind, default) in known.items():
        if default == "required" and not kind.startswith("VAR_"):
            yield f"{path} now requires {name}"


def test_names_and_arguments():
    current = surface.names()
    assert sorted(RECORDED["names"].keys() - current.keys()) == []
    found = [x for path, old in RECORDED["names"].items() for x in breaks(path, old, current[path])]
    assert found == []


@pytest.mark.parametrize(
    "current",
    [
        ["x POSITIONAL_OR_KEYWORD required"],
        ["x KEYWORD_ONLY required", "y KEYWORD_ONLY 1"],
        ["y POSITIONAL_OR_KEYWORD 1", "x POSITIONAL_OR_KEYWORD 0"],
        ["x POSITIONAL_OR_KEYWORD required", "y KEYWORD_ONLY 2"],
        ["x POSITIONAL_OR_KEYWORD required", "y KEYWORD_ONLY 1", "z KEYWORD_ONLY required"],
    ],
)
def test_each_kind_of_break_is_noticed(current):
    assert (
        len([*breaks("f", ["x POSITIONAL_OR_KEYWORD required", "y KEYWORD_ONLY 1"], current)]) == 1
    )


def test_flags():
    current = surface.flags()
    for command, flags in RECORDED["flags"].items():
        assert sorted(set(flags) - set(current[command])) == [], command


@pytest.mark.parametrize("command", RECORDED["json_keys"])
def test_json_keys(command, tmp_path):
    current = surface.json_keys(command, tmp_path)
    assert sorted(set(RECORDED["json_keys"][command]) - set(current)) == []


def test_a_policy_file_opens_whole():
    assert CommitPolicy.load(surface.FOLDER / "policy.json") == CommitPolicy(**POLICY)


def test_a_plan_file_opens_whole():
    path = surface.FOLDER / "plan.json"
    plan, stored = PrecisionPlan.load(path), json.loads(path.read_text())
    assert (plan.bits, plan.nbytes) == (stored["bits"], stored["nbytes"])
    assert len(set(plan.bits.values())) > 1
