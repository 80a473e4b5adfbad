"""The drop-in ops and their Mk1 variants, against the oracle and the contract's own examples."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_commit
from mlx_commit.compat import mk1
from tests.oracle import policy as oracle

from .arrays import (
    INF,
    NAN,
    assert_fields,
    assert_values,
    each_float_type,
    on_host,
    primitives,
    to_mlx,
)
from .backends import about_types
from .canvases import SETTINGS, STOP_IDS, arguments, random_canvas

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.numerics]

# Batches either side of where Metal moves an input out of constant memory; canvases either side
# of a vector, a simdgroup and a threadgroup.
SHAPES = [(1, 8), (1, 256), (7, 31), (8, 1), (8, 1025), (150, 5), (100, 33), (40, 257)]
CONFIDENCE_OPTIONS = [
    {},
    {"top_k": 40},
    {"min_p": 0.05},
    {"top_k": 3, "min_p": 0.001, "entropy_weight": 0.4},
    {"confidence_power": 1.0, "eps": 1e-3},
    {"confidence_power": 0.5, "entropy_weight": 0.0},
    {"confidence_power": 3.5, "target_confidence": 0.6, "failure_budget": 0.1},
]


def confidence_inputs():
    edges = [0, 1e-30, 1e-6, 0.5, 1 - 1e-6, 1, -1, 2, NAN, INF, -INF]
    p = np.concatenate([edges, np.linspace(0, 1, 40), 1 - np.logspace(-7, -1, 20)])
    entropy = np.concatenate([[0, -1, 100, 1e30, NAN, INF, -INF], np.logspace(-5, 1.1, 24)])
    return np.meshgrid(p, entropy)


@pytest.mark.parametrize("options", CONFIDENCE_OPTIONS, ids=lambda options: "-".join(options))
def test_confidence_and_failure_rate(options):
    p, entropy = map(to_mlx, confidence_inputs())
    expected = oracle.confidence(np.array(p), np.array(entropy), **options)
    assert_values(mlx_commit.fused_commit_confidence(p, entropy, **options), expected, 2e-6)
    assert_values(mlx_commit.fused_commit_failure_rate(p, entropy, **options), 1 - expected, 2e-6)


@pytest.mark.only_on("native")
@pytest.mark.parametrize("name", ["confidence_power", "entropy_weight"])
@pytest.mark.parametrize("value", [10, 50, 500])
def test_settings_that_magnify_rounding(backend, name, value):
    rng = np.random.default_rng(0)
    p, entropy = (mx.array(x) for x in (1 - 10 ** rng.uniform(-4, 0, 50_000), rng.random(50_000)))
    with backend.rare_form():
        fused = mlx_commit.fused_commit_confidence(p, entropy / 10, **{name: value})
    with backend.rare_form(), mlx_commit.use_backend("fallback"):
        op_by_op = mlx_commit.fused_commit_confidence(p, entropy / 10, **{name: value})
    assert_values(fused, np.array(op_by_op), 2e-6)


@each_float_type
@about_types
def test_confidence_of_each_float_type(dtype):
    p, entropy = (to_mlx(x, dtype) for x in confidence_inputs())
    expected = oracle.confidence(**on_host({"p": p, "entropy": entropy}))
    assert_values(mlx_commit.fused_commit_confidence(p, entropy), expected, 2e-6)


@pytest.mark.only_on("native", "simulated", "gpu")
def test_a_setting_that_is_an_array_is_read_anew_traced_and_differentiated(backend):
    def confidence(weight):
        p, entropy = mx.array([[0.9, 0.5]]), mx.array([[0.5, 2.0]])
        return mlx_commit.fused_commit_confidence(p, entropy, entropy_weight=weight).sum()

    weight = mx.array(1.0)
    with backend.rare_form():
        assert mx.grad(confidence)(weight).item() == pytest.approx(-0.125, abs=1e-3)
        assert mx.allclose(mx.compile(confidence)(weight), confidence(1.0))
        assert mx.allclose(confidence(weight), confidence(1.0))
        weight *= 0
        assert confidence(weight).item() == pytest.approx(0.9**2 + 0.5**2)


def test_the_jump_budget_can_be_given():
    canvas, settings = random_canvas(40, 12), SETTINGS | {"jump_failure_budget": 0.9}
    decision = mlx_commit.select_commit_lengths(**arguments(canvas), **settings)
    assert_fields(decision, oracle.select(canvas, **settings))


def test_risk_is_added_left_to_right_in_float32():
    rates = mx.broadcast_to(mx.array([[0.02], [0.05], [0.01]]), (3, 256))
    lengths = mlx_commit.prefix_failure_commit_lengths(rates, failure_budget=0.2)
    assert lengths.tolist() == [10, 3, 19]


def test_budgets_that_long_sums_land_on():
    # Each row reaches the budget exactly in real arithmetic, so only the rounding decides.
    rates = np.repeat(np.float32(0.2) / np.arange(1, 301, dtype=np.float32)[:, None], 310, axis=1)
    expected = [oracle.prefix_length(row, 0.2, [True] * 310) for row in rates]
    lengths = mlx_commit.prefix_failure_commit_lengths(to_mlx(rates), failure_budget=0.2)
    assert lengths.tolist() == expected


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_lengths_and_reasons(shape):
    canvas = random_canvas(*shape)
    given, rows = arguments(canvas), canvas.rows()
    tokens, rates = given["sampled_token_ids"], given["jump_failure_rate"]
    limits = {"failure_budget": 2.0, "valid_mask": given["valid_mask"]}
    lengths = given["remaining_lengths"]

    assert mlx_commit.prefix_failure_commit_lengths(rates, **limits).tolist() == [
        oracle.prefix_length(row.jump_failure_rate, 2.0, row.valid_mask) for row in rows
    ]
    assert mlx_commit.first_committed_token_lengths(tokens, lengths, STOP_IDS).tolist() == [
        oracle.stop_length(row.sampled_token_ids, row.remaining_lengths, STOP_IDS) for row in rows
    ]
    bounded = mlx_commit.bounded_prefix_failure_commit_lengths(
        tokens, rates, remaining_lengths=lengths, stop_token_id=STOP_IDS, **limits
    )
    assert bounded.tolist() == [
        oracle.bounded_length(ids, row.jump_failure_rate, 2.0, row.valid_mask, most, STOP_IDS)
        for row, ids, most in zip(rows, canvas[0], canvas.remaining_lengths, strict=True)
    ]
    reasons = mlx_commit.infer_commit_reason(
        lengths,
        jump_rows=given["active_rows"],
        commit_token_ids=tokens,
        terminal_token_ids=STOP_IDS,
    )
    assert reasons.tolist() == [
        oracle.reason(row.remaining_lengths, row.active_rows, row.sampled_token_ids, STOP_IDS)
        for row in rows
    ]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_selection(shape):
    canvas = random_canvas(*shape)
    decision = mlx_commit.select_commit_lengths(**arguments(canvas), **SETTINGS)
    assert_fields(decision, oracle.select(canvas, **SETTINGS))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_mk1_selection(shape):
    canvas, settings = random_canvas(*shape, seed=1), {**SETTINGS, "jump_failure_budget": 0.9}
    decision = mk1.select_commit_lengths(**arguments(canvas), **settings)
    assert type(decision) is mk1.CommitPolicyDecision
    assert_fields(decision, oracle.select(canvas, **settings, mk1=True))


@pytest.mark.parametrize(
    "changes",
    [
        {"max_ponder_steps": None},
        {"max_ponder_steps": 0, "stagnation_threshold": 0},
        {"max_ponder_steps": -1, "min_progress": 10.0},
        {"max_ponder_steps": 1, "failure_budget": 0.6},
        {"failure_budget": INF},
        {"stop_token_id": tuple(range(16))},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_selection_settings(changes):
    canvas, settings = random_canvas(120, 12), SETTINGS | changes
    decision = mlx_commit.select_commit_lengths(**arguments(canvas), **settings)
    assert_fields(decision, oracle.select(canvas, **settings))


def test_a_nan_anywhere_in_a_long_row_blocks_only_the_stagnation_jump():
    width = 700
    spots = [1, 31, 32, 255, 256, width - 1]
    canvas = random_canvas(2 * len(spots) + 1, width)
    for rates in canvas.normal_failure_rate, canvas.previous_failure_rate, canvas.jump_failure_rate:
        rates[:] = 0.5
    canvas.active_rows[:], canvas.valid_mask[:], canvas.remaining_lengths[:] = True, True, width
    for row, spot in enumerate(spots):
        canvas.normal_failure_rate[row, spot] = NAN
        canvas.previous_failure_rate[len(spots) + row, spot] = INF
    canvas.stagnation_steps[:] = 50
    for ponder, expected in ((0, [False] * 12 + [True]), (50, [True] * 13)):
        canvas.ponder_steps[:] = ponder
        decision = mlx_commit.select_commit_lengths(**arguments(canvas), **SETTINGS)
        assert decision.jump_rows.tolist() == expected


def test_more_than_sixteen_stop_ids(backend):
    canvas, settings = random_canvas(40, 12), SETTINGS | {"stop_token_id": range(0, 110, 3)}
    with backend.rare_form():
        decision = mlx_commit.select_commit_lengths(**arguments(canvas), **settings)
    assert_fields(decision, oracle.select(canvas, **settings))


def first_stops(tokens, stop_ids):
    tokens = mx.broadcast_to(tokens, (8, 8))
    return mlx_commit.first_committed_token_lengths(tokens, mx.full(8, 8), stop_ids)[0].item()


def test_numpy_integers_are_stop_ids():
    for stop_ids in (np.int64(3), [np.int32(5), np.uint8(3)], np.array([5, 3])):
        assert first_stops(mx.arange(8), stop_ids) == 4


def test_a_lone_stop_id_counts_in_any_form_even_if_it_is_0():
    tokens, lengths = mx.array([[4, 0, 5], [4, 5, 0]]), mx.array([3, 2])
    for zero in (0, mx.array(0), mx.array([0]), np.array(0), np.int64(0)):
        assert mlx_commit.first_committed_token_lengths(tokens, lengths, zero).tolist() == [2, 2]
        reasons = mlx_commit.infer_commit_reason(
            lengths, commit_token_ids=tokens, terminal_token_ids=zero
        )
        assert reasons.tolist() == [3, 1]


def test_any_nonzero_entry_of_a_mask_is_true():
    rates = mx.full((2, 4), 0.25)
    for mask in (mx.array([[2, -1, 8, 0]] * 2), mx.array([[0.5, 2.0, -1.0, 0.0]] * 2)):
        found = mlx_commit.prefix_failure_commit_lengths(rates, failure_budget=0.8, valid_mask=mask)
        assert found.tolist() == [3, 3]


@about_types
def test_a_stop_id_that_the_dtype_cannot_hold_never_matches():
    signed = mx.array([0, 7, -1, -(2**31), 2, 2, 2, 2])
    assert first_stops(signed, [2**32 + 7, 2**32 - 1, 2**31, 2**32, 2**70, 2**64 - 1]) == 8
    assert first_stops(signed, [2**32 + 7, -1]) == 3
    assert first_stops(signed.view(mx.uint32), [-1, -(2**31), 2**32 + 7]) == 8
    assert first_stops(signed.view(mx.uint32), [2**32 - 1]) == 3
    assert first_stops(signed.astype(mx.int64) + 2**32, [7, 0, 2**32 + 2]) == 5


def test_an_empty_canvas_commits_nothing():
    canvas = random_canvas(3, 1)
    canvas = oracle.Canvas(*(x[:, :0] if x.ndim == 2 else x for x in canvas))
    given = arguments(canvas)
    decision = mlx_commit.select_commit_lengths(**given, **SETTINGS)
    assert_fields(decision, oracle.select(canvas, **SETTINGS))

    tokens, lengths = given["sampled_token_ids"], mx.array([0, 2, -1])
    assert mlx_commit.first_committed_token_lengths(tokens, lengths, 1).tolist() == [0, 2, -1]
    rates = given["normal_failure_rate"]
    assert mlx_commit.prefix_failure_commit_lengths(rates, failure_budget=1).tolist() == [0] * 3


@pytest.mark.only_on("fallback")
def test_an_empty_canvas_is_never_reduced():
    """MLX 0.32.4 hangs on that, but only now and then."""
    canvas = oracle.Canvas(*(x[:, :0] if x.ndim == 2 else x for x in random_canvas(3, 1)))
    decision = mlx_commit.select_commit_lengths(**arguments(canvas), **SETTINGS)
    reasons = mlx_commit.infer_commit_reason(
        decision.commit_lengths,
        commit_token_ids=decision.commit_token_ids,
        terminal_token_ids=STOP_IDS,
    )
    assert not {"Sum", "Or"} & set(primitives(reasons))
    assert reasons.tolist() == [mlx_commit.COMMIT_REASON_NONE] * 3
