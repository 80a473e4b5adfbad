"""Launches bind the buffers that Metal would, and are as lazy as MLX's own."""

import io
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from tests.metal_sim import KernelError, Simulator
from tests.metal_sim.small_kernels import launch

DOUBLE = "y[i] = 2 * x[i];"
GATHER = "y[i] = x[elem_to_loc(long(i), x_shape, x_strides, x_ndim)];"
VIEWS = {
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1, ::-2],
    "broadcast": lambda a: mx.broadcast_to(a[3], (5, 8)),
    "sliced": lambda a: a[1:, 3:6],
}


def matrix():
    return mx.arange(64, dtype=mx.float32).reshape(8, 8)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("strided", [True, False])
def test_views(view, strided):
    x = view(matrix())
    assert launch(GATHER, x, strided=strided).tolist() == x.tolist()


@pytest.mark.parametrize(
    ("view", "strided", "strides"),
    [("reversed", True, [-8, -2]), ("broadcast", True, [0, 1]), ("reversed", False, [4, 1])],
)
def test_strides_are_the_real_ones(view, strided, strides):
    y = launch("y[i] = x_strides[i % 2];", VIEWS[view](matrix()), strided=strided)
    assert y[0, :2].tolist() == strides


def test_a_view_ends_where_its_elements_do():
    x = mx.arange(64, dtype=mx.float32)
    with pytest.raises(KernelError, match="heap-buffer-overflow"):
        mx.eval(launch("y[i] = x[i + 1];", x[:32]))
    with pytest.raises(KernelError, match="before the start of `x`"):
        mx.eval(launch("y[i] = x[int(i) - 1];", x[1:]))


@pytest.mark.parametrize(
    "pointer", ["reinterpret_cast<const device float4*>(x)", "((const device float4*)x)"]
)
def test_a_view_keeps_its_alignment(pointer):
    body = f"float4 v = {pointer}[i / 4]; y[i] = v[i % 4];"
    x = mx.arange(64, dtype=mx.float32)
    assert launch(body, x[4:36]).tolist() == list(range(4, 36))
    with pytest.raises(KernelError, match="alignment 16, 8 bytes past"):
        mx.eval(launch(body, x[2:34]))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.int32, mx.bool_])
def test_init_value_fills_what_the_kernel_leaves(dtype):
    y = launch("if (i > 0) { y[i] = x[i]; }", mx.zeros(3, dtype), init_value=1.0)
    assert y.tolist() == [1, 0, 0]


def test_modes_may_differ_only_in_the_bits_of_a_nan():
    # The modes fill uninitialised locals differently, which sets `unset` apart.
    body = "ushort unset[2]; unset[0] = 0; y[i] = as_type<T>(ushort({} | unset[i % 2] % 4));"
    x = mx.zeros(8, mx.bfloat16)
    assert mx.isnan(launch(body.format("0x7fc0"), x)).all()
    with pytest.raises(KernelError, match="differs between modes"):
        mx.eval(launch(body.format("0x7f80"), x))


def test_scalars_and_a_ragged_grid():
    body = """
    uint3 at = thread_position_in_grid;
    y[at.y * threads_per_grid.x + at.x] = scale * threads_per_threadgroup.x + shift;
    """
    kernel = Simulator().metal_kernel("ragged", ["scale", "shift"], ["y"], body)
    (y,) = kernel(
        inputs=[10, mx.array(0.5)],
        output_shapes=[(2, 5)],
        output_dtypes=[mx.float32],
        grid=(5, 2, 1),
        threadgroup=(3, 4, 1),
    )
    assert y.tolist() == [[30.5, 30.5, 30.5, 20.5, 20.5]] * 2


@pytest.mark.parametrize(
    ("dispatch", "diagnosis"),
    [({"threadgroup": (32, 9, 1)}, "288 threads per group"), ({"grid": (0, 1, 1)}, "empty")],
)
def test_refuses_a_bad_dispatch(dispatch, diagnosis):
    with pytest.raises(KernelError, match=diagnosis):
        launch(DOUBLE, **dispatch)


def test_a_launch_is_one_primitive_and_is_recorded_when_evaluated():
    simulator = Simulator()
    kernel = simulator.metal_kernel("copy", ["x"], ["y"], "y[0] = x[0];")
    y = mx.array([7])
    for _ in range(2):
        (y,) = kernel(
            inputs=[y],
            output_shapes=[(1,)],
            output_dtypes=[mx.int32],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
        )
    graph = io.StringIO()
    mx.export_to_dot(graph, y)
    assert graph.getvalue().count("label") == graph.getvalue().count("CustomKernel") == 2
    assert simulator.launches == []
    assert y.item() == 7
    assert simulator.launches == ["copy", "copy"]
    (source,) = simulator.sources
    assert "const constant int32_t* x [[buffer(0)]]" in source


def test_transformations_need_rules_as_on_metal():
    x = matrix()
    with pytest.raises(ValueError, match=r"vmap.*CustomKernel"):
        mx.vmap(lambda row: launch(DOUBLE, row))(x)
    with pytest.raises(ValueError, match=r"vjp.*CustomKernel"):
        mx.grad(lambda a: launch(DOUBLE, a).sum())(x)


def test_runs_under_compile_vmap_and_grad():
    double = mx.custom_function(lambda a: launch(DOUBLE, a))
    double.vjp(lambda primal, cotangent, output: double(cotangent))
    double.vmap(lambda a, axis: (double(a), axis))
    compiled = mx.compile(lambda a: double(a + 1))
    for x in (matrix(), -matrix()):
        assert mx.array_equal(compiled(x), 2 * x + 2)
        assert mx.array_equal(mx.vmap(double)(x), 2 * x)
        assert mx.array_equal(mx.grad(lambda a: (double(a) * a).sum())(x), 4 * x)


def test_runs_from_threads_and_across_streams():
    def work(shift):
        x = mx.add(matrix(), shift, stream=mx.new_stream(mx.cpu))
        return launch(DOUBLE, x, stream=mx.new_stream(mx.cpu)).sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [4032 + 128 * shift for shift in range(8)]


@pytest.mark.parametrize("read", [mx.eval, mx.async_eval, np.array, mx.array.tolist])
def test_a_failure_reaches_the_reader_and_spares_the_next_launch(read):
    with pytest.raises(KernelError, match=r"\[small\] unwritten output"):
        read(launch(DOUBLE, grid=(63, 1, 1)) + 1)
    assert launch(DOUBLE).sum().item() == 4032
