import pytest

from mlx_commit.evaluation.agreement import EvalReport
from mlx_commit.evaluation.comparison import UniformComparison
from tests.evaluation.test_agreement import result


@pytest.mark.parametrize(("matching", "outcome"), [(51, "win"), (50, "tie"), (49, "loss")])
def test_outcome(matching, outcome):
    plan, uniform = (EvalReport([result(1, count)], 1) for count in (matching, 50))
    assert UniformComparison(plan, uniform).outcome == outcome
