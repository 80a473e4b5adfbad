"""The targets of fine-tuning: `mlx_lm.lora` as it is, and under `mlx-commit run`."""

import json
from typing import NamedTuple
from unittest import mock

import mlx.core as mx
import pytest

from mlx_commit.cli.main import main
from tests.requirements import require_model

lora = pytest.importorskip("mlx_lm.lora")
utils = pytest.importorskip("mlx_lm.utils")
saved_models = pytest.importorskip("tests.integrations.saved_models")

pytestmark = pytest.mark.models

BATCH = 2


class Training(NamedTuple):
    losses: list[float]
    peak: int  # Bytes, with the weights.
    seconds: float  # Of the last step.


def train(folder, text, length, is_patched, *flags):
    """The real command, with its defaults but for the batch."""
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data/train.jsonl").write_text(f"{json.dumps({'text': text})}\n" * BATCH)
    paths = "--model", folder, "--data", folder / "data", "--adapter-path", folder / "adapters"
    sizes = "--batch-size", BATCH, "--max-seq-length", length + 1, "--steps-per-report", 1
    command = ["mlx_lm.lora", "--train", *map(str, (*paths, *sizes, *flags))]
    callback = mock.Mock()
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    with (
        mock.patch.object(lora, "get_reporting_callbacks", return_value=callback),
        mock.patch("sys.argv", command),
    ):
        assert not (main(["run", *command]) if is_patched else lora.main())
    reports = [call.args[0] for call in callback.on_train_loss_report.call_args_list]
    assert reports[0]["trained_tokens"] == BATCH * length
    losses, seconds = [x["train_loss"] for x in reports], 1 / reports[-1]["iterations_per_second"]
    return Training(losses, mx.get_peak_memory() - before, seconds)


def compare(run, folder, text, length, *flags):
    theirs, ours = (train(folder, text, length, is_patched, *flags) for is_patched in (False, True))
    assert ours.losses == pytest.approx(theirs.losses, abs=2e-2 if run.device == "gpu" else 1e-3)
    return theirs, ours


def note_memory(run, work, theirs, ours):
    run.note(f"{work}: the host's memory", theirs.peak / 1e6, " MB")
    run.note(f"{work}: our memory", ours.peak / 1e6, " MB")


def test_smollm(run, tmp_path):
    source = require_model(saved_models.SMOLLM)
    model, tokenizer, config = utils.load(source, return_config=True)
    # MLX's 16-bit matmuls on a CPU are so slow that they would hide the rest.
    dtype = mx.float32 if run.device == "cpu" else mx.bfloat16
    model.set_dtype(dtype)
    utils.save(tmp_path, source, model, tokenizer, config)
    text = " ".join(f"{a} times {b} is {a * b}." for a in range(16) for b in range(16))

    work = "mlx_lm.lora, SmolLM2"
    # A CPU's step takes half a minute. So a short text compiles the kernels, and checks an update.
    compare(run, tmp_path, text, 176, "--iters", 2)
    theirs, ours = compare(run, tmp_path, text, 1024, "--iters", 1 if run.device == "cpu" else 5)
    note_memory(run, work, theirs, ours)
    logits = BATCH * 1024 * config["vocab_size"] * dtype.size
    run.judge(
        f"{work}: memory saved over the size of the logits", (theirs.peak - ours.peak) / logits
    )
    run.judge(f"{work}: a step over the host's", ours.seconds / theirs.seconds)


def test_a_small_body(run, tmp_path):
    saved_models.save_llama(tmp_path, vocab_size=150_000, hidden_size=128, intermediate_size=512)
    text = " ".join(f"<{5 + i % 7}>" for i in range(2049))
    work = "mlx_lm.lora, 150,000 tokens on a small body"
    length = 512 if run.device == "cpu" else 2048  # A GPU queues several chunks.
    theirs, ours = compare(run, tmp_path, text, length, "--iters", 1, "--num-layers", 2)
    note_memory(run, work, theirs, ours)
    run.judge(f"{work}: memory over the host's", ours.peak / theirs.peak)
