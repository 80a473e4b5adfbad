"""The calls to record."""

import mlx.core as mx
import numpy as np

from tests.conformance.arrays import INF, NAN, to_mlx, type_name
from tests.conformance.canvases import SETTINGS, STOP_IDS, arguments, random_canvas

from .calls import Call

CONFIDENCE = "fused_commit_confidence"
FAILURE_RATE = "fused_commit_failure_rate"
PREFIX = "prefix_failure_commit_lengths"
FIRST_STOP = "first_committed_token_lengths"
BOUNDED = "bounded_prefix_failure_commit_lengths"
SELECT = "select_commit_lengths"
REASON = "infer_commit_reason"

PROBABILITIES = to_mlx([[0, 1e-4, 0.1, 0.5, 0.9, 0.999, 1, -1, NAN, INF]]).T
ENTROPIES = to_mlx([-1, 0, 0.05, 0.7, 3, 12, NAN, INF])
# Away from every clip and kink, where one side's gradient is as right as the other's.
SMOOTH = [
    to_mlx([0.03, 0.2, 0.4, 0.5, 0.6, 0.8, 0.95, 0.99, 2.0]),
    to_mlx([1.5, 0.1, 2.0, 0.9, 4.0, 0.6, 0.1, 0.3, 1.0]),
]


def original():
    yield from _shared()
    for target in (None, 0, 0.3, 0.6, 0.9, 0.99999, 1):
        for budgets in ([], [0.05], [1e-6], [0.5, 0.5]):
            yield Call(
                f"{target}-{budgets}", "commit_target_confidence_bias", [target, *budgets], {}
            )
    for options in (
        {"top_k": 1},
        {"top_k": 40, "min_p": 0.05, "entropy_weight": 0.5},
        {"top_k": -1, "min_p": 0.0, "confidence_power": 1.0},
        {"min_p": 1e-3, "target_confidence": 0.6, "failure_budget": 0.1, "confidence_power": 3.0},
    ):
        label = "-".join(options)
        yield Call(label, CONFIDENCE, [PROBABILITIES, ENTROPIES], options)
        for transform in ("vjp", "jvp"):
            yield Call(f"{transform}-{label}", FAILURE_RATE, SMOOTH, options, transform)
    for name, value in (("confidence_power", 0.0), ("confidence_power", 0.1), ("eps", 0.7)):
        yield Call(f"{name}={value}", CONFIDENCE, SMOOTH, {name: value}, rare=True)
    yield from _positions()
    yield from _reasons()
    yield from _array_settings()
    yield from _numpy_arguments()


def mk1():
    yield from _shared()
    yield Call("vocab_size", CONFIDENCE, SMOOTH, {"vocab_size": 7})
    yield Call("vocab_size", FAILURE_RATE, SMOOTH, {"vocab_size": 7, "eps": 0.01})
    yield Call("newer-keyword", FAILURE_RATE, SMOOTH, {"top_k": 7})
    yield _select("jump-budget", _given(24), jump_failure_budget=0.5)
    yield _select("jump-budget=0", _given(1, 2), jump_failure_budget=0)


def _shared():
    yield from _confidences()
    yield from _lengths()
    yield from _selections()


def _confidences():
    for function in (CONFIDENCE, FAILURE_RATE):
        yield Call("broadcast", function, [PROBABILITIES, ENTROPIES], {})
        yield Call("unknown-keyword", function, SMOOTH, {"temperature": 1})
        for transform in ("vjp", "jvp"):
            yield Call(transform, function, SMOOTH, {}, transform)
    p, entropy = SMOOTH
    yield Call("eps", CONFIDENCE, [PROBABILITIES, ENTROPIES], {"eps": 0.01})
    yield Call("0-d", CONFIDENCE, [p[3], entropy[3]], {})
    yield Call("0-d-and-1-d", CONFIDENCE, [p[3], entropy], {})
    yield Call("3-d", CONFIDENCE, [p.reshape(3, 1, 3), entropy[:2, None]], {})
    yield Call("empty", CONFIDENCE, [mx.zeros((0, 9)), entropy], {})
    yield Call("mismatched", CONFIDENCE, [p, entropy[:2]], {})
    yield Call("integers", CONFIDENCE, [mx.arange(9) % 2, mx.arange(9)], {}, rare=True)
    narrow = [p.astype(mx.bfloat16), entropy.astype(mx.float16)]
    yield Call("narrow", CONFIDENCE, narrow, {})
    yield Call("vjp-narrow", CONFIDENCE, narrow, {}, "vjp")
    yield Call("vjp-broadcast", CONFIDENCE, [p[:, None], entropy[2:5]], {}, "vjp")
    yield Call("vjp-0-d", CONFIDENCE, [p[3], entropy[3]], {}, "vjp")


def _given(batch, width=6, **dtypes):
    return arguments(random_canvas(batch, width, seed=2), **dtypes)


def _lengths():
    given = _given(12)
    tokens, rates = given["sampled_token_ids"], given["normal_failure_rate"]
    lengths, mask = given["remaining_lengths"], given["valid_mask"]
    budget = {"failure_budget": 0.2}

    yield Call("plain", PREFIX, [rates], budget)
    yield Call("mask", PREFIX, [rates], {**budget, "valid_mask": mask})
    yield Call("int-mask", PREFIX, [rates], {**budget, "valid_mask": mask * 1}, rare=True)
    yield Call("float16", PREFIX, [rates.astype(mx.float16)], budget)
    yield Call("rounding", PREFIX, [to_mlx([[0.02], [0.05], [0.01]]) * mx.ones(24)], budget)
    yield Call("strict", PREFIX, [mx.full((1, 8), 0.125)], {"failure_budget": 0.5})
    yield Call("no-rows", PREFIX, [rates[:0]], budget)
    yield Call("1-d", PREFIX, [rates[0]], budget)
    yield Call("mask-shape", PREFIX, [rates[:2]], {**budget, "valid_mask": mask[:1]})
    for value in (0, -1.0, NAN, INF, 1e-50):
        yield Call(f"budget={value}", PREFIX, [rates[:3]], {"failure_budget": value})

    tokens = tokens % 5
    yield Call("one-id", FIRST_STOP, [tokens, lengths, 3], {})
    yield Call("repeated-ids", FIRST_STOP, [tokens, lengths, [3, 0, 3]], {})
    for dtype in (mx.uint32, mx.int64):
        unsigned = mx.abs(lengths).astype(dtype)
        yield Call(type_name(dtype), FIRST_STOP, [tokens.astype(dtype), unsigned, 3], {})
    yield Call(
        "int8", FIRST_STOP, [tokens.astype(mx.int8), lengths.astype(mx.int8), 3], {}, rare=True
    )
    yield Call("floats", FIRST_STOP, [tokens * 1.0, lengths * 1.0, 3], {}, rare=True)
    yield Call("no-rows", FIRST_STOP, [tokens[:0], lengths[:0], 3], {})
    yield Call("no-ids", FIRST_STOP, [tokens[:1], lengths[:1], []], {})
    yield Call("lengths-shape", FIRST_STOP, [tokens[:1], lengths[:2], 3], {})
    yield Call("1-d", FIRST_STOP, [tokens[0], lengths[:6], 3], {})

    limits = {**budget, "remaining_lengths": lengths, "stop_token_id": 3}
    yield Call("plain", BOUNDED, [tokens, rates], limits)
    wide = {**limits, "remaining_lengths": lengths.astype(mx.int64), "valid_mask": mask}
    yield Call("dtypes", BOUNDED, [tokens.astype(mx.uint32), rates.astype(mx.bfloat16)], wide)
    yield Call("rates-shape", BOUNDED, [tokens, rates[:1]], limits)
    yield Call("remaining-shape", BOUNDED, [tokens[:1], rates[:1]], limits)


def _positions():
    given = _given(10, 8)
    tokens, lengths = given["sampled_token_ids"] % 4, given["remaining_lengths"]
    limits = {"failure_budget": 2.0, "remaining_lengths": lengths, "stop_token_id": 3}
    for label, positions in (
        ("reversed", to_mlx([range(7, -1, -1)], mx.int32)),
        ("scattered", to_mlx([[9, -4, 2, 2, 8, 0, 7, 30]], mx.int32)),
        ("int64", to_mlx([range(3, 11)], mx.int64)),
        ("shape", mx.arange(8)),
    ):
        yield Call(f"positions-{label}", FIRST_STOP, [tokens, lengths, 3], {"positions": positions})
        if label != "reversed":
            rates = given["normal_failure_rate"]
            yield Call(
                f"positions-{label}", BOUNDED, [tokens, rates], {**limits, "positions": positions}
            )


def _reasons():
    given = _given(16)
    lengths, jumps = given["remaining_lengths"], {"jump_rows": given["ponder_steps"] > 3}
    tokens = {"commit_token_ids": given["sampled_token_ids"] % 9}
    terminals = {"terminal_token_ids": STOP_IDS}
    yield Call("lengths", REASON, [lengths], {})
    yield Call("no-terminals", REASON, [lengths], jumps | tokens)
    yield Call("no-tokens", REASON, [lengths], jumps | terminals)
    yield Call("everything", REASON, [lengths], jumps | tokens | terminals)
    unsigned = {"commit_token_ids": tokens["commit_token_ids"].astype(mx.uint32)}
    yield Call("dtypes", REASON, [lengths.astype(mx.int64)], unsigned | terminals)
    yield Call("no-rows", REASON, [lengths[:0]], {})
    yield Call("0-d", REASON, [lengths[1]], {}, rare=True)
    yield Call("2-d", REASON, [lengths.reshape(4, 4)], {"jump_rows": mx.array(True)}, rare=True)
    yield Call("jumps-shape", REASON, [lengths[:3]], jumps, rare=True)


def _array_settings():
    for label, options in {
        "weight": {"entropy_weight": mx.array(0.5)},
        "by-position": {"entropy_weight": mx.linspace(0, 2, 9), "eps": mx.array(0.05)},
        "wider": {"confidence_power": mx.array([[1.0], [3.0]]), "top_k": 3},
        "numpy-power": {"confidence_power": np.array([[1.5]], np.float32)},
    }.items():
        yield Call(f"array-{label}", FAILURE_RATE, SMOOTH, options, rare=True)
    scalars = {"top_k": 3, "min_p": 0.25, "target_confidence": 0.5, "failure_budget": 0.125}
    yield Call("array-scalars", CONFIDENCE, SMOOTH, {k: mx.array(x) for k, x in scalars.items()})
    yield Call("array-0-d", CONFIDENCE, [x[0] for x in SMOOTH], {"eps": mx.zeros(2)}, rare=True)
    given = _given(24)
    scalars = {"failure_budget": [0.5], "min_progress": 0.25, "max_ponder_steps": 3}
    yield _select("array-scalars", given, **{k: mx.array(x) for k, x in scalars.items()})
    yield _select("array-thresholds", given, True, stagnation_threshold=mx.arange(24) % 5 * 4)
    yield _select("nan-limits", given, True, stagnation_threshold=NAN, max_ponder_steps=NAN)
    yield _select("fractions", given, True, stagnation_threshold=2.5, max_ponder_steps=7.5)


def _numpy_arguments():
    given = _given(12)
    for name in ("remaining_lengths", "ponder_steps", "stagnation_steps"):
        yield _select(f"numpy-{name}", given, **{name: np.array(given[name], np.int64)})
    tokens, rates = given["sampled_token_ids"], given["jump_failure_rate"]
    yield _select("numpy-tokens", given, sampled_token_ids=np.array(tokens))
    lengths = np.array(given["remaining_lengths"])
    limits = {"failure_budget": np.array(2.0), "stop_token_id": STOP_IDS}
    yield Call("numpy", BOUNDED, [tokens, rates], limits | {"remaining_lengths": lengths})
    yield Call("numpy", FIRST_STOP, [np.array(tokens), lengths, STOP_IDS], {})
    # Beside an MLX array, a NumPy one takes its type.
    wide, wide_lengths = np.array(tokens, np.int64), lengths.astype(np.int64)
    yield _select("numpy-int64-sampled", given, sampled_token_ids=wide)
    yield _select("numpy-int64-greedy", given, greedy_token_ids=wide)
    yield _select("numpy-int64-both", given, sampled_token_ids=wide, greedy_token_ids=wide + 1)
    yield Call("numpy-int64", FIRST_STOP, [wide, wide_lengths, STOP_IDS], {})
    yield Call("numpy-float64", FIRST_STOP, [tokens, lengths + 0.5, STOP_IDS], {})
    positions = {"positions": mx.arange(tokens.shape[1], dtype=mx.int16)[None]}
    yield Call("numpy-positions", FIRST_STOP, [tokens, wide_lengths, STOP_IDS], positions)
    yield Call("numpy", REASON, [lengths], {"jump_rows": lengths > 2})
    yield Call("numbers", REASON, [3], {"jump_rows": True}, rare=True)


def _select(label, given, rare=False, **changes):
    return Call(label, SELECT, [], given | SETTINGS | changes, rare=rare)


def _selections():
    yield _select("plain", _given(64))
    yield _select("no-mask", _given(24), valid_mask=None)
    yield _select("int64-float16", _given(12, ids=mx.int64, rates=mx.float16))
    yield _select("uint32-bfloat16", _given(12, ids=mx.uint32, rates=mx.bfloat16))
    yield _select("no-rows", {name: x[:0] for name, x in _given(1).items()})
    given = _given(12)
    mixed = {
        "greedy_token_ids": given["greedy_token_ids"].astype(mx.uint32),
        "remaining_lengths": mx.abs(given["remaining_lengths"]).astype(mx.uint32),
        "ponder_steps": given["ponder_steps"].astype(mx.int64),
    }
    yield _select("mixed-integers", given | mixed)
    yield _select("int-masks", given, True, active_rows=given["active_rows"] * 1)
    yield _select("progress-at-the-limit", _progress_rows(), min_progress=0.125)

    tiny = _given(2, 2)
    for name, array in tiny.items():
        yield _select(f"shape-of-{name}", tiny | {name: array[:1]})
    for name, value in (
        ("min_progress", -0.1),
        ("failure_budget", 0),
        ("stop_token_id", []),
        ("max_ponder_steps", 0),
        ("stagnation_threshold", 0),
    ):
        yield _select(f"{name}={value}", tiny, **{name: value})


def _progress_rows():
    """Waiting rows whose mean progress is exact: below, at and above 0.125, and not finite."""
    rows = [
        # The previous rates, and where the mask has holes.
        ([0.5625, 0.5, 0.5, 0.5], []),
        ([0.625, 0.5, 0.5, 0.5], []),
        ([0.75, 0.5, 0.5, 0.5], []),
        ([0.5, 0.5, 0.5, NAN], []),
        ([0.5, 0.5, 0.5, INF], [3]),
        ([0.0, 1.5, 0.5, 0.5], []),
        ([0.0, 1.5, 0.5, 0.5], [1]),
        ([0.0, 0.0, 2.5, 0.5], [3]),
        ([0.0, 0.0, 2.5, 0.5], [2]),
        ([0.5, 0.5, 0.5, 0.5], [0]),
    ]
    batch = len(rows)
    half = mx.full((batch, 4), 0.5)
    return _given(batch, 4) | {
        "normal_failure_rate": half,
        "jump_failure_rate": half,
        "previous_failure_rate": to_mlx([rates for rates, _ in rows]),
        "valid_mask": to_mlx([~np.isin(range(4), holes) for _, holes in rows]),
        "ponder_steps": mx.zeros(batch, mx.int32),
        "stagnation_steps": mx.full(batch, 5),
        "active_rows": mx.ones(batch, mx.bool_),
        "remaining_lengths": mx.full(batch, 4),
    }
