"""Put a model of your own on the rolling canvas. This toy spells out a sentence."""

import mlx.core as mx

from mlx_commit import CommitPolicy
from mlx_commit.decoding import Canvas, Stopping, decode_canvas

SENTENCE = b"Commit what you are sure of.\n"


def model(rows, state):
    """Like a denoiser, it grows surer of a position with each step spent on it."""
    starts = mx.array([len(row.context) for row in rows])
    positions = starts[:, None] + mx.arange(len(rows[0].canvas))  # [batch, width]
    targets = mx.array(list(SENTENCE))[positions % len(SENTENCE)]
    age = mx.ones(positions.shape) if state is None else state + 1
    logits = 4.5 * age[..., None] * (mx.arange(128) == targets[..., None])  # [batch, width, vocab]
    return logits, age  # the loop shifts `age` along with each row's canvas


prompts = [b"Commit", b"Commit what you"]
stopping = Stopping(max_tokens=64, stop_token_ids=(ord("\n"),))
canvas = Canvas(width=8, vocab_size=128)
decoding = decode_canvas(model, prompts, canvas, stopping, commit=CommitPolicy(failure_budget=0.2))
for step in decoding:
    print(f"row {step.row}, step {step.number}: {step.reason:6} {bytes(step.token_ids)}")
for prompt, result in zip(prompts, decoding.results, strict=True):
    print((prompt + bytes(result.token_ids)).decode(), end="")
