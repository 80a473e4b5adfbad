// All that the kernels need from Metal. prelude_cuda.h defines the same names.

#define MC_FUNCTION METAL_FUNC
#define MC_SHARED threadgroup
#define MC_IN_DEVICE device
#define MC_IN_GROUP threadgroup
#define MC_IN_THREAD thread
#define MC_UNROLL _Pragma("clang loop unroll(full)")
#define MC_NO_UNROLL _Pragma("clang loop unroll(disable)")
#define MC_PLACE(position, extent, group, lane) \
  mc::place(position.z* extent.y + position.y, position.x, group.x, lane)

using Long = int64_t;
using Ulong = uint64_t;
using Half = half;
using Bfloat = bfloat16_t;
using Counter = metal::atomic_uint;

template <typename To, typename From>
MC_FUNCTION To same_bits(From value) {
  return as_type<To>(value);
}

MC_FUNCTION int leading_zeros(uint value) {
  return int(metal::clz(value));
}

// Ignores a NaN in `b`. Bare fmax is the fast variant, which need not, even in safe mode.
MC_FUNCTION float larger_number(float a, float b) {
  return b > a ? b : a;
}

MC_FUNCTION float multiply_add(float a, float b, float c) {
  return metal::fma(a, b, c);
}

MC_FUNCTION float precise_exp(float x) {
  return metal::precise::exp(x);
}

MC_FUNCTION float precise_log(float x) {
  return metal::precise::log(x);
}

MC_FUNCTION float precise_pow(float x, float y) {
  return metal::precise::pow(x, y);
}

MC_FUNCTION float precise_tanh(float x) {
  return metal::precise::tanh(x);
}

MC_FUNCTION float fast_exp2(float x) {
  return metal::fast::exp2(x);
}

MC_FUNCTION float fast_divide(float a, float b) {
  return metal::fast::divide(a, b);
}

template <typename T>
MC_FUNCTION T lanes_sum(T value) {
  return metal::simd_sum(value);
}

template <typename T>
MC_FUNCTION T lanes_min(T value) {
  return metal::simd_min(value);
}

template <typename T>
MC_FUNCTION T lanes_max(T value) {
  return metal::simd_max(value);
}

MC_FUNCTION int lanes_running_sum(int value) {
  return metal::simd_prefix_inclusive_sum(value);
}

// The first `distance` lanes get their own value.
MC_FUNCTION float from_earlier_lane(float value, int distance) {
  return metal::simd_shuffle_up(value, ushort(distance));
}

MC_FUNCTION void group_barrier() {
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
}

MC_FUNCTION void counter_clear(MC_IN_GROUP Counter* counter) {
  metal::atomic_store_explicit(counter, 0u, metal::memory_order_relaxed);
}

MC_FUNCTION uint counter_read(MC_IN_GROUP Counter* counter) {
  return metal::atomic_load_explicit(counter, metal::memory_order_relaxed);
}

// Returns the old value.
MC_FUNCTION uint counter_add(MC_IN_GROUP Counter* counter, uint amount) {
  return metal::atomic_fetch_add_explicit(counter, amount, metal::memory_order_relaxed);
}

MC_FUNCTION void counter_or(MC_IN_GROUP Counter* counter, uint bits) {
  metal::atomic_fetch_or_explicit(counter, bits, metal::memory_order_relaxed);
}
