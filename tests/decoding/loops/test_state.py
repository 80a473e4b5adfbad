"""A canvas model like Modilify: a tree of state, and the last step's statistics."""

import dataclasses
from typing import NamedTuple

import mlx.core as mx
import pytest

from mlx_commit.decoding import Canvas, Stopping, Unshifted, decode_canvas
from tests.decoding.toys import VOCAB, Recorded, peaked


class Pair(NamedTuple):
    age: mx.array
    seen: mx.array


@dataclasses.dataclass(frozen=True)
class Latent:
    pair: Pair
    others: dict


FILL = {"pair": Pair(-1, True), "others": {"memory": Unshifted(7), "slots": [mx.array([8, 9])]}}


def model(rows, state, *_):
    """Row `i` commits `i + 1` tokens in each step."""
    batch = len(rows)
    chances = [[0.999 if i <= row.row else 0.3 for i in range(4)] for row in rows]
    ages = mx.array([[10 * row.row + i for i in range(4)] for row in rows])
    others = {
        "memory": ages[:, :3],
        "slots": [mx.zeros((batch, 4, 2), mx.bfloat16)],
        "plain": ages + 1,
        "absent": None,
    }
    state = Latent(Pair(ages, mx.zeros((batch, 4), mx.bool_)), others)
    return peaked([[1, 2, 3, 4]] * batch, chances), state


@pytest.fixture
def second_call():
    """The model's arguments after row 0 has left and row 2 has joined."""
    recorded, canvas = Recorded(model), Canvas(4, VOCAB, state_fill=FILL, feedback=True)
    decoding = decode_canvas(recorded, [(), ()], canvas, [Stopping(1), Stopping(4)])
    next(decoding)
    decoding.admit((), Stopping(3))
    decoding.finish()
    assert recorded.calls[0][1:] == (None, None)
    return recorded.calls[1]


def test_each_array_has_its_own_fill_or_stays_unshifted(second_call):
    _, state, _ = second_call
    assert state.pair.age.tolist() == [[12, 13, -1, -1], [-1] * 4]
    assert state.pair.seen.tolist() == [[False, False, True, True], [True] * 4]
    assert state.others["memory"].tolist() == [[10, 11, 12], [7] * 3]
    assert state.others["plain"].tolist() == [[13, 14, 0, 0], [0] * 4]
    (slots,) = state.others["slots"]
    assert (slots.dtype, slots[0].tolist()) == (mx.bfloat16, [[0, 0], [0, 0], [8, 9], [8, 9]])
    assert state.others["absent"] is None


def test_the_model_sees_the_last_steps_statistics(second_call):
    _, _, last = second_call
    assert last.stats.sampled_ids.tolist() == [[3, 4, -1, -1], [-1] * 4]
    assert last.stats.sampled_confidence[0].tolist() == pytest.approx([0.3, 0.3, 0, 0], abs=1e-5)
    assert (last.lengths.tolist(), last.idle_steps.tolist()) == ([2, 4], [0, 0])


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (0, r"state\['others'\]\['memory'\] of shape \[1, 3\]"),
        ({"pear": 1}, "names 'pear'"),
        ("zero", "must be a number"),
    ],
)
def test_a_fill_that_does_not_fit_is_named(fill, message):
    with pytest.raises(ValueError, match=message):
        next(decode_canvas(model, [()], Canvas(4, VOCAB, state_fill=fill), Stopping()))
