"""The counts of a kernel's steps."""

import mlx.core as mx

from tests.metal_sim import CountingSimulator

BODY = """
uint i = thread_position_in_grid.x;
int sum = 0;
for (int turn = 0; turn < x[i]; ++turn) {
  sum += turn;
}
if (i > 9 && sum > 0) {
  sum = -1;
}
y[i] = sum;
"""


def missed(*launches):
    with CountingSimulator() as simulator:
        kernel = simulator.metal_kernel("counted", ["x"], ["y"], BODY)
        for turns in launches:
            size = len(turns), 1, 1
            outputs = {"output_shapes": [size[:1]], "output_dtypes": [mx.int32]}
            mx.eval(kernel(inputs=[mx.array(turns)], grid=size, threadgroup=size, **outputs))
        (source,) = simulator.sources
        steps = [step for step, count in simulator.counts(source).items() if not count]
    assert all(step.code in source.splitlines()[step.line - 1] for step in steps)
    return {(step.code, step.outcome) for step in steps}


def test_what_no_thread_does_is_missed():
    assert missed([1] * 8) == {
        ("for (int turn = 0; turn < x[i]; ++turn) {", "repeats"),
        ("i > 9", "true"),
        ("if (i > 9 && sum > 0) {", "runs"),
    }


def test_launches_add_up():
    assert missed([2] * 12) == {("sum > 0", "false")}
    assert missed([2] * 12, [0] * 12) == set()
