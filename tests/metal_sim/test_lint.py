"""Source that Apple's compiler refuses is refused, and its near misses are not."""

import mlx.core as mx
import pytest

from tests.metal_sim import KernelError, Simulator
from tests.metal_sim.small_kernels import launch

NO_ADDRESS_SPACE = "no address space"

REFUSED = {
    "pointer": ("const T* p = x;", "", NO_ADDRESS_SPACE),
    "cast": ("float v = *(const float*)x;", "", NO_ADDRESS_SPACE),
    "reference parameter": ("", "void f(float& a) {}", NO_ADDRESS_SPACE),
    "template parameter": ("", "template <class U> void f(const U* a) {}", NO_ADDRESS_SPACE),
    "method": ("", "struct S { float get() { return 1; } };", NO_ADDRESS_SPACE),
    "threadgroup as device": ("threadgroup float s[4]; device float* p = s;", "", "__local float"),
    "threadgroup in a helper": ("", "void f() { threadgroup float s[4]; }", "local address space"),
    "program scope": ("", "constexpr int n = 1;", "constant address space"),
    "write to an input": ("x[i] = T(1.0f);", "", "no viable overloaded '='"),
    "float to bfloat": ("y[i] = float(x[i]) * 2.0f;", "", "no viable overloaded '='"),
    "double": ("double d = 1;", "", "'double'"),
    "long long": ("long long n = 1;", "", "uses long long"),
    "lambda": ("auto f = [](float a) { return a; };", "", "uses a lambda"),
    "goto": ("goto end; end:;", "", "uses goto"),
    "64-bit simd": ("simd_sum(long(i));", "", "no matching function for call to 'simd_sum'"),
    "mixed signs": ("max(1, i);", "", "call to 'max' is ambiguous"),
    "C library": ("expf(1.0f);", "", "undeclared identifier 'expf'"),
    "as_type": ("as_type<uint>(x[i]);", "", "types of one size"),
    "non-ASCII": ("// \N{GREEK SMALL LETTER TAU}", "", "not ASCII"),
}


@pytest.mark.parametrize(("body", "header", "diagnosis"), REFUSED.values(), ids=REFUSED)
def test_refuses(body, header, diagnosis):
    with pytest.raises(KernelError, match=diagnosis):
        launch(body, mx.ones(64, mx.bfloat16), header=header)


def test_an_input_of_under_eight_elements_is_not_in_device_memory():
    body = "const device T* p = x; y[i] = p[i];"
    assert launch(body, mx.ones(8)).tolist() == [1] * 8
    with pytest.raises(KernelError, match="__constant float"):
        launch(body, mx.ones(7))


def test_accepts_address_spaces_from_macros_and_structs_in_buffers():
    header = """
    #define DEVICE device
    #define SHARED threadgroup
    #define THREAD thread
    #define BARRIER() threadgroup_barrier(mem_flags::mem_threadgroup)
    constant constexpr int kWidth = 32;
    struct Pair { float a, b; };
    template <typename U, int N> struct Scratch { U values[N]; };
    inline float total(const DEVICE Pair& pair) { return pair.a + pair.b; }
    inline void twice(THREAD float& value) { value *= 2; }
    template <typename U> void put(SHARED U* to, U value) { *to = value; }
    """
    body = """
    SHARED Scratch<float, 2 * kWidth> scratch;
    SHARED float first[2 * (kWidth + 0)], second[2][kWidth];
    const DEVICE Pair* pairs = reinterpret_cast<const DEVICE Pair*>(x);
    Pair copy = pairs[i / 2];
    float local = total(pairs[i / 2]);
    twice(local);
    put(scratch.values + i, local);
    first[i] = copy.a;
    second[i / kWidth][i % kWidth] = copy.b;
    BARRIER();
    if constexpr (sizeof(T) == 2) { as_type<ushort>(x[i]); }
    y[63 - i] = scratch.values[63 - i] - first[63 - i] - second[1 - i / kWidth][31 - i % kWidth];
    """
    assert launch(body, header=header).tolist() == [4 * (i // 2) + 1 for i in range(64)]


def test_refuses_a_thirty_second_buffer():
    def call(input_count):
        names = [f"x{index}" for index in range(input_count)]
        kernel = Simulator().metal_kernel("many", names, ["y"], "y[0] = x0_shape[0];")
        return kernel(
            inputs=[mx.ones(3)] * input_count,
            output_shapes=[(1,)],
            output_dtypes=[mx.int32],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
        )[0]

    assert call(29).item() == 3
    with pytest.raises(KernelError, match="32 buffers"):
        call(30)
