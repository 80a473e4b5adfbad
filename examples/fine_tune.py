"""Fine-tune SmolLM2 with LoRA through mlx-lm's trainer, with its loss and then with ours.

Both runs give the same losses. Ours never holds the logits of the whole batch, so it takes less
memory. Start from it to write another loss: for this one, `mlx-commit run mlx_lm.lora` needs no
code. To try any other model of mlx-lm, pass its name or folder.
"""

import sys
import tempfile
from pathlib import Path

import mlx.core as mx
from mlx.optimizers import Adam
from mlx_lm import load
from mlx_lm.tuner import TrainingArgs, linear_to_lora_layers, train
from mlx_lm.tuner.callbacks import TrainingCallback
from mlx_lm.tuner.trainer import default_loss

from mlx_commit.integrations.heads import model_logprobs

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, LENGTH = 3, 8, 64


def chunked_loss(model, batch, lengths):
    """Each row of `lengths` holds the first and the last position that count."""
    positions = mx.arange(1, batch.shape[1])
    counts = (positions >= lengths[:, :1]) & (positions <= lengths[:, 1:])
    labels = mx.where(counts, batch[:, 1:], -100)
    logprobs = model_logprobs(model, batch[:, :-1], labels, ignore_index=-100)
    return -logprobs.sum() / counts.sum(), counts.sum()


class Losses(TrainingCallback, list):
    def on_train_loss_report(self, report):
        self.append(report["train_loss"])


def fine_tune(loss):
    """The loss at each step, and the most memory that training took beside the weights."""
    model, tokenizer = load(MODEL)
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)  # MLX's 16-bit matmul is slow there.
    model.freeze()
    mx.random.seed(0)
    linear_to_lora_layers(model, 1, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    mx.eval(model.parameters())

    tables = (" ".join(f"{a} times {b} is {a * b}." for b in range(2, 13)) for a in range(BATCH))
    examples = [(tokenizer.encode(text)[:LENGTH], 0) for text in tables]
    losses, weights = Losses(), mx.get_active_memory()
    mx.reset_peak_memory()
    with tempfile.TemporaryDirectory() as folder:
        adapters = Path(folder) / "adapters.safetensors"
        settings = TrainingArgs(BATCH, STEPS, steps_per_report=1, adapter_file=adapters)
        train(model, Adam(1e-3), examples, args=settings, loss=loss, training_callback=losses)
    return losses, mx.get_peak_memory() - weights


runs = {"mlx-lm": fine_tune(default_loss), "model_logprobs": fine_tune(chunked_loss)}
for name, (losses, peak) in runs.items():
    print(f"{name:14} {peak / 1e6:6.0f} MB, losses", *(f"{loss:.4f}" for loss in losses))
