"""The simulator's Metal library computes what Metal's is specified to."""

import mlx.core as mx
import numpy as np
import pytest

from tests.metal_sim.small_kernels import launch

LANE = np.arange(32)


def evaluate(expressions, x, setup=""):
    """Each expression of `v`, which is `x[i]`, as a row. One kernel computes them all."""
    stores = (f"y[{row * x.size} + i] = T({text});" for row, text in enumerate(expressions))
    body = "\n".join(["T v = x[i];", setup, *stores])
    y = launch(body, mx.array(x), output_shapes=[(len(expressions), x.size)])
    return dict(zip(expressions, np.array(y), strict=True))


def check(expected, x, setup="", rtol=0):
    for text, row in evaluate(expected, x, setup).items():
        np.testing.assert_allclose(row, expected[text], rtol=rtol, err_msg=text)


def test_simd_functions():
    v = (LANE * 7 % 32 - 9).astype(np.int32)
    expected = {
        "simd_sum(v)": v.sum(),
        "simd_sum(float(v))": v.sum(),
        "simd_min(v)": -9,
        "simd_min(uint(v))": 0,
        "simd_max(float(v))": 22,
        "simd_any(v == 22) + 2 * simd_all(v > -9) + 4 * simd_all(v > -10)": 5,
        "simd_prefix_inclusive_sum(v)": v.cumsum(),
        "simd_prefix_exclusive_sum(float(v))": v.cumsum() - v,
        "simd_broadcast(v, 3)": v[3],
        "simd_shuffle(v, 31 - i)": v[::-1],
        "simd_shuffle_xor(int2(0, v), 5).y": v[LANE ^ 5],
        "simd_shuffle_down(v, 2)": np.r_[v[2:], v[30:]],
        "simd_shuffle_up(v, 2)": np.r_[v[:2], v[:30]],
        "simd_shuffle_and_fill_up(v, -v, 2)": np.r_[-v[30:], v[:30]],
        "ulong(simd_ballot(i == 1 || i == 4))": 18,
    }
    check(expected, v)


def test_integer_functions_and_vectors():
    v = np.array([0, 1, 12, 0x3C004000, 0x80000000, 0xFFFFFFFF, 5, 6], np.uint32)
    expected = {
        "clz(v)": [32 - n.bit_length() for n in v.tolist()],
        "ctz(v)": [32, 0, 2, 14, 31, 0, 0, 1],
        "popcount(v)": [n.bit_count() for n in v.tolist()],
        "mulhi(v, v)": [n * n >> 32 for n in v.tolist()],
        "clamp(v, 2u, 9u)": v.clip(2, 9),
        "as_type<ushort2>(v).y": v >> 16,
        "as_type<half2>(0x3C004000u).x": 2,
        "as_type<uint>(half2(2.0f, 1.0f))": 0x3C004000,
        "((uint4(1, 2, v, 4) << 1) ^ uint4(1)).z": (v << 1) ^ 1,
        "(2.0f * float4(sum) + 1.0f)[3]": 11,
    }
    check(expected, v, setup="ushort4 sum(1, 2, 3, 4); sum += 1;")


def test_float_functions():
    v = np.linspace(0.25, 8, 32, dtype=np.float32)
    exact = v.astype(np.float64)
    expected = {f"precise::{name}(v)": getattr(np, name)(exact) for name in ("exp", "exp2", "log")}
    expected |= {
        "precise::log2(v)": np.log2(exact),
        "precise::tanh(v)": np.tanh(exact),
        "precise::pow(v, 1.5f)": exact**1.5,
        "precise::divide(1.0f, v)": 1 / exact,
        "fma(v, v, 1.0f)": exact**2 + 1,
        "rint(v)": np.rint(v),
        "floor(-v)": np.floor(-v),
        "ldexp(v, -3)": v / 8,
        "max(v, NAN) + min(NAN, v)": 2 * v,
        "isnan(v * NAN) + isinf(v / 0.0f) + isfinite(v) + isfinite(NAN)": 3,
        "bfloat(1.0f + 3.0f / 256)": 1 + 4 / 256,
        "sizeof(1.0)": 4,
        "FLT_MIN * (v / 16) * 1e30f": 0,
    }
    check(expected, v, rtol=2**-23)


def test_bare_functions_are_a_few_ulp_out():
    rows = evaluate(["precise::exp(v)", "fast::exp(v)", "exp(v)"], LANE.astype(np.float32))
    precise, fast, bare = (row.view(np.int32) for row in rows.values())
    assert np.array_equal(bare, fast)
    assert np.abs(fast - precise).max() == 3


@pytest.mark.parametrize("dtype", [np.uint32, np.int32])
def test_atomics_do_not_race_with_each_other(dtype):
    setup = """
    threadgroup atomic<T> cells[3];
    if (i < 3) { atomic_store_explicit(cells + i, 20, memory_order_relaxed); }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    atomic_fetch_add_explicit(&cells[0], v, memory_order_relaxed);
    atomic_fetch_min_explicit(&cells[1], v, memory_order_relaxed);
    atomic_fetch_max_explicit(&cells[2], v, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    """
    v = np.arange(-3, 61).astype(dtype)
    results = [20 + v.sum(dtype=dtype), v.min(), v.max()]
    load = "atomic_load_explicit(&cells[{}], memory_order_relaxed)"
    check({load.format(cell): result for cell, result in enumerate(results)}, v, setup)
