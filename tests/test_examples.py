import runpy
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from mlx_commit.integrations.hub import loading
from tests.integrations.saved_models import MODERNBERT, SMOLLMS, save_llama
from tests.requirements import require_model

EXAMPLES = Path(__file__).parent.parent / "examples"


def output_of(name, capsys, *arguments):
    with mock.patch("sys.argv", [name, *map(str, arguments)]):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out.splitlines()


def test_own_model(capsys):
    assert output_of("own_model.py", capsys)[-2:] == ["Commit what you are sure of."] * 2


@pytest.mark.models
def test_drafts_halve_the_passes_of_copying_and_editing(capsys, monkeypatch):
    # In float32 on any device: in bfloat16, the width of a pass can decide a near tie.
    monkeypatch.setattr(loading, "on_cpu", lambda: True)
    lines = output_of("draft_and_verify.py", capsys, require_model(*SMOLLMS))
    rows = [line.split() for line in lines[1::2]]
    assert {same for *_, same in rows} == {"True"}
    ratios = {name: int(greedy) / int(draft) for name, greedy, draft, _ in rows}
    answers = dict(zip(ratios, lines[2::2], strict=True))
    assert ratios["copy"] >= 2 and ratios["json"] >= 2
    assert ": 9000," in answers["json"]


@pytest.mark.models
def test_continuous_batching(capsys):
    lines = output_of("continuous_batching.py", capsys, require_model(*SMOLLMS))
    answers = dict(line.split(" -> ") for line in lines[::2])
    assert sum(int(line.split()[0]) - int(line.split()[3]) for line in lines[1::2]) > 0  # Drafts.
    assert len(answers) == 4
    assert "Paris" in answers["What is the capital of France?"]
    assert answers["In which year did people first land on the Moon?"].strip("'").isdigit()


def test_block_samplers(capsys):
    lines = output_of("block_samplers.py", capsys)
    assert [line.split(": ")[1] for line in lines] == ["Blocks fill in any order"] * 4


def test_fine_tuning_gives_the_trainers_losses_in_less_memory(capsys, monkeypatch, tmp_path):
    folder = save_llama(tmp_path, vocab_size=8192, num_hidden_layers=1)
    monkeypatch.setattr(mx, "compile", lambda step, **_: step)  # On a CPU it takes half a minute.
    theirs, ours = (line.split() for line in output_of("fine_tune.py", capsys, folder)[-2:])
    losses = [float(x) for x in ours[4:]]
    assert losses == pytest.approx([float(x) for x in theirs[4:]], abs=2e-3)
    assert losses[-1] < losses[0]
    assert int(ours[1]) < int(theirs[1])


@pytest.mark.models
def test_rollouts_score_as_they_were_drawn_and_a_step_favours_the_best(capsys):
    require_model(MODERNBERT)
    lines = output_of("score_rollouts.py", capsys)[1:]
    drawn, scored, advantages, after = np.array([x.split()[:4] for x in lines], float).T
    assert scored == pytest.approx(drawn, abs=2e-3)
    assert advantages @ (after - scored) > 0
