"""The record that carries logits and their options from one launch to the next."""

import mlx.core as mx
import pytest

from mlx_commit.contract.logits import TOKEN_STATS
from mlx_commit.ops.distribution import Distribution


@pytest.mark.parametrize("value", [0.5, None, mx.array([0.5])], ids=repr)
def test_a_misspelt_name_is_refused(value):
    source = Distribution.of("test", mx.zeros((1, 4)), {}, None)
    with pytest.raises(TypeError, match="'topp'"):
        source.changed(topp=value)
    with pytest.raises(TypeError, match="'key'"):
        source.launch(TOKEN_STATS, key=value)
