import runpy
from pathlib import Path

import pytest

from tests.integrations.saved_models import SMOLLM
from tests.requirements import require_model

EXAMPLES = Path(__file__).parent.parent / "examples"


def output_of(name, capsys):
    runpy.run_path(str(EXAMPLES / name))
    return capsys.readouterr().out.splitlines()


def test_own_model(capsys):
    assert output_of("own_model.py", capsys)[-2:] == ["Commit what you are sure of."] * 2


@pytest.mark.models
def test_drafts_halve_the_passes_of_copying_and_editing(capsys):
    require_model(SMOLLM)
    rows = [line.rsplit(maxsplit=3) for line in output_of("draft_and_verify.py", capsys)[1:]]
    assert {same for *_, same in rows} == {"True"}
    ratios = {name: int(greedy) / int(draft) for name, greedy, draft, _ in rows}
    assert min(ratios["copy"], ratios["edit prose"], ratios["edit code"]) >= 2
