import runpy
from pathlib import Path

import pytest

from tests.integrations.saved_models import MODERNBERT
from tests.requirements import require_model

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


@pytest.mark.models
def test_both_formulations_repeat_the_decisions_of_the_run(capsys):
    main = runpy.run_path(str(DEMO))["main"]
    assert main(model=require_model(MODERNBERT)) == 0
    out = capsys.readouterr().out
    assert out.count("' of Paris'") == 2 and out.endswith("The decisions are the same.\n")
