"""An op gives the same bits however its inputs lie in memory."""

import mlx.core as mx
import pytest

from mlx_commit import token_probabilities, token_stats, top_two_margin

from .arrays import NAN, assert_same, each_float_type, to_mlx, to_numpy
from .backends import with_eager
from .catalogue import OPS, each_op

pytestmark = pytest.mark.usefixtures("backend")


def copied(x):
    return to_mlx(to_numpy(x), x.dtype)


def sliced(x):
    """Inside a larger array, whose other elements would spoil any result."""
    poison = NAN if mx.issubdtype(x.dtype, mx.floating) else 1
    return mx.pad(x, 1, constant_values=poison)[(slice(1, -1),) * x.ndim]


def transposed(x):
    return copied(x.T).T


def backwards(x):
    everything = (slice(None, None, -1),) * x.ndim
    return copied(x[everything])[everything]


def strided(x):
    return mx.stack([x, mx.zeros_like(x)], axis=-1).flatten(-2)[..., ::2]


def broadcast(x):
    return mx.broadcast_to(x[2:3], x.shape)


# Each op meets the view that has an offset and gaps. The others meet each kind of operand.
VIEWS = [(name, sliced) for name in OPS] + [
    (name, view)
    for name in ("commit_step", "by_row", "verify")
    for view in (transposed, backwards, strided, broadcast)
]


@with_eager
@pytest.mark.parametrize(("name", "view"), VIEWS)
def test_views(name, view):
    op = OPS[name]
    views = [view(x) for x in op.inputs()]
    assert_same(op(*views), op(*map(copied, views)))


@each_op
@with_eager
def test_inputs_are_left_unchanged(op):
    inputs = op.inputs()
    before = [copied(x) for x in inputs]
    mx.eval(op(*inputs))
    assert_same(inputs, before)


LOGIT_VIEWS = {
    "last position": lambda x: x[:, -1],
    "some positions": lambda x: x[:, 1:3],
    "every other row": lambda x: x[::2],
    "rows reversed": lambda x: x[::-1],
    "leading axes swapped": lambda x: x.swapaxes(0, 1),
    "one position repeated": lambda x: mx.broadcast_to(x[:, :1], x.shape),
    "vocabulary trimmed": lambda x: x[..., 3:-2],
    "one logit repeated": lambda x: mx.broadcast_to(x[..., :1], x.shape),
    "four axes": lambda x: x.reshape(3, 2, 2, -1).transpose(2, 0, 1, 3)[:, 1:],
}


@each_float_type
@pytest.mark.numerics
def test_views_of_logits_whose_rows_are_not_aligned(dtype):
    key = mx.random.key(0)
    logits = mx.random.normal((3, 4, 4103), key=key).astype(dtype)
    for view in LOGIT_VIEWS.values():
        assert_same(token_stats(view(logits), key=key), token_stats(copied(view(logits)), key=key))


@pytest.mark.parametrize("function", [token_probabilities, top_two_margin])
@pytest.mark.numerics
def test_views_of_logits_under_a_cutoff(function):
    logits = mx.random.normal((3, 4, 203), key=mx.random.key(0))
    for view in LOGIT_VIEWS.values():
        assert_same(function(view(logits), min_p=0.1), function(copied(view(logits)), min_p=0.1))
