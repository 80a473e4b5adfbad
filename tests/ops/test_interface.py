"""Names, signatures and defaults, and what importing the package costs."""

import inspect
import subprocess
import sys

import mlx.core as mx
import pytest

import mlx_commit
from mlx_commit import CommitDecision, CommitState, MLXCommitPolicyDecision, TokenStats
from tests.conformance.arrays import assert_same
from tests.recorded.calls import interface, load


@pytest.mark.parametrize(
    ("name", "module"), [("original", mlx_commit), ("mk1", mlx_commit.compat.mk1)]
)
def test_the_interface_is_that_of_the_module_it_replaces(name, module):
    recorded, _ = load(name)
    ours = interface(module, recorded)
    for member, theirs in zip(ours.values(), recorded.values(), strict=True):
        # Ours may end with further keywords, such as stream, that are off by default.
        while isinstance(member, dict) and len(member["parameters"]) > len(theirs["parameters"]):
            assert member["parameters"].pop()[1:] == ["KEYWORD_ONLY", "None"]
    assert ours == recorded
    assert set(recorded) <= set(module.__all__)


def test_the_named_tuples_keep_their_fields():
    assert TokenStats._fields == (
        "sampled_ids",
        "sampled_confidence",
        "greedy_ids",
        "greedy_confidence",
        "entropy",
        "log_normalizer",
    )
    assert CommitState._fields == ("failure_rate", "ponder_steps", "stagnation_steps")
    assert CommitDecision._fields == (*MLXCommitPolicyDecision.__dataclass_fields__, "reasons")


def test_the_initial_state():
    counters = mx.zeros(2, mx.int32)
    assert_same(CommitState.initial(2, 3), (mx.ones((2, 3)), counters, counters))


@pytest.mark.parametrize("name", ["token_stats", "token_probabilities", "top_two_margin"])
def test_options_of_logits_are_keywords_that_are_off_by_default(name):
    _, *options = inspect.signature(getattr(mlx_commit, name)).parameters.values()
    assert {option.kind for option in options} == {inspect.Parameter.KEYWORD_ONLY}
    defaults = {option.name: option.default for option in options if option.default}
    assert defaults in ({"temperature": 1.0}, {"temperature": 1.0, "dtype": mx.float32})


def test_an_unknown_attribute_is_an_attribute_error():
    assert not hasattr(mlx_commit, "patches")


def test_importing_and_using_the_package_loads_nothing_heavier_than_mlx():
    script = (
        "import sys, mlx.core as mx; before = set(sys.modules); import mlx_commit;"
        "mx.eval(mlx_commit.token_stats(mx.zeros((2, 8)), top_k=2));"
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"mlx_commit"}
    layers = {name.split(".")[1] for name in loaded if name.startswith("mlx_commit.")}
    assert not layers & {"benchmark", "cli", "decoding", "evaluation", "integrations"}


def test_the_package_works_where_the_environment_is_a_plain_dict():
    script = (
        "from unittest import mock\n"
        "with mock.patch('os.environ', {'MLX_COMMIT_BACKEND': 'fallback'}):\n"
        "    import mlx_commit; print(mlx_commit.active_backend())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "fallback\n"


def test_an_unknown_option_is_a_type_error():
    with pytest.raises(TypeError, match=r"token_stats.*'temp'"):
        mlx_commit.token_stats(mx.zeros(3), temp=1)
