"""Seeded inputs for the policy, whose rows between them take every branch of it."""

import mlx.core as mx
import numpy as np

from mlx_commit import CommitState, TokenStats
from tests.oracle.policy import Canvas

from .arrays import INF, NAN, to_mlx

STOP_IDS = (106, 1)
# No mean of a few three-digit rates lands on this min_progress, where rounding could tip it.
SETTINGS = {
    "failure_budget": 0.2,
    "stop_token_id": STOP_IDS,
    "stagnation_threshold": 3,
    "min_progress": 0.00503731,
    "max_ponder_steps": 6,
}


def random_canvas(batch, width, seed=0):
    rng = np.random.default_rng([seed, batch, width])
    shape = batch, width

    def per_row(*choices):
        return rng.choice(choices, (batch, 1))

    def now_and_then():
        return rng.random(shape) < per_row(0, 0, 0, 1.5) / max(width, 2)

    def tokens():
        stops = rng.choice(STOP_IDS, shape)
        return np.where(now_and_then(), stops, rng.integers(2, 100, shape)).astype(np.int32)

    def spoiled(rates):
        odd = rng.choice([NAN, INF, -INF, -0.5, 3.0], shape)
        digits = 3 if width < 32 else 7
        return np.where(now_and_then(), odd, rates.round(digits)).astype(np.float32)

    normal = rng.random(shape) * per_row(0.3, 0.6, 2) / width
    previous = normal + per_row(-0.1, 0, 0, 0.002, 0.3)
    blocked = per_row(0, 0.5)
    normal[:, :1] += blocked
    previous[:, :1] += blocked * per_row(0, 1, 1)
    return Canvas(
        tokens(),
        spoiled(normal),
        spoiled(previous),
        tokens(),
        spoiled(rng.random(shape) * per_row(3 / width, 8 / width, 1)),
        rng.integers(0, 7, batch, np.int32),
        rng.integers(0, 5, batch, np.int32),
        rng.random(batch) < 0.85,
        rng.choice([-3, 0, 1, width // 2, width, *[width + 9] * 5], batch).astype(np.int32),
        ~now_and_then(),
    )


def arguments(canvas, ids=mx.int32, rates=mx.float32):
    """A canvas as the keywords of ``select_commit_lengths``."""
    return {
        name: to_mlx(x, ids if name.endswith("_ids") else rates if name.endswith("_rate") else None)
        for name, x in canvas._asdict().items()
    }


def random_step(batch, width, seed=0):
    """The statistics, the state and the array keywords of ``commit_step``."""
    canvas = random_canvas(batch, width, seed)
    rng = np.random.default_rng(seed)
    sampled, greedy = (
        1 - np.clip(np.nan_to_num(rates), 0, 1) / 2
        for rates in (canvas.normal_failure_rate, canvas.jump_failure_rate)
    )
    entropy = rng.random((batch, width)) * (1 - sampled) * 12
    fields = canvas.sampled_token_ids, sampled, canvas.greedy_token_ids, greedy, entropy, entropy
    state = canvas.previous_failure_rate, canvas.ponder_steps, canvas.stagnation_steps
    limits = ("remaining_lengths", "active_rows", "valid_mask")
    return (
        TokenStats(*map(to_mlx, fields)),
        CommitState(*map(to_mlx, state)),
        {name: to_mlx(getattr(canvas, name)) for name in limits},
    )
