// All that the kernels need from CUDA. prelude_metal.h defines the same names.

#define MC_FUNCTION __device__ __forceinline__
#define MC_SHARED __shared__
#define MC_IN_DEVICE
#define MC_IN_GROUP
#define MC_IN_THREAD
#define MC_UNROLL _Pragma("unroll")
#define MC_NO_UNROLL _Pragma("unroll 1")
#define MC_PLACE(...)                                                                              \
  mc::place(blockIdx.z* gridDim.y + blockIdx.y, blockIdx.x * blockDim.x + threadIdx.x, blockDim.x, \
            threadIdx.x % 32)

using ushort = unsigned short;
using uint = unsigned int;
using Long = long long;
using Ulong = unsigned long long;
using Half = __half;
using Bfloat = __nv_bfloat16;
using Counter = uint;

template <typename To, typename From>
MC_FUNCTION To same_bits(From value) {
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

MC_FUNCTION int leading_zeros(uint value) {
  return __clz(int(value));
}

// Ignores a NaN in `b`.
MC_FUNCTION float larger_number(float a, float b) {
  return fmaxf(a, b);
}

MC_FUNCTION float multiply_add(float a, float b, float c) {
  return fmaf(a, b, c);
}

MC_FUNCTION float precise_exp(float x) {
  return expf(x);
}

MC_FUNCTION float precise_log(float x) {
  return logf(x);
}

MC_FUNCTION float precise_pow(float x, float y) {
  return powf(x, y);
}

MC_FUNCTION float precise_tanh(float x) {
  return tanhf(x);
}

// exp2f and __fdividef spend three more instructions each on subnormals.
MC_FUNCTION float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MC_FUNCTION float fast_divide(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
}

template <typename T>
MC_FUNCTION T lanes_sum(T value) {
  for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0u, value, distance);
  }
  return value;
}

template <typename T>
MC_FUNCTION T lanes_min(T value) {
  for (int distance = 16; distance > 0; distance /= 2) {
    value = min(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

template <typename T>
MC_FUNCTION T lanes_max(T value) {
  for (int distance = 16; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

MC_FUNCTION int lanes_running_sum(int value) {
  for (uint distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, value, distance);
    value += threadIdx.x % 32 >= distance ? earlier : 0;
  }
  return value;
}

// The first `distance` lanes get their own value.
MC_FUNCTION float from_earlier_lane(float value, int distance) {
  return __shfl_up_sync(~0u, value, distance);
}

MC_FUNCTION void group_barrier() {
  __syncthreads();
}

MC_FUNCTION void counter_clear(Counter* counter) {
  *counter = 0;
}

MC_FUNCTION uint counter_read(Counter* counter) {
  return *counter;
}

// Returns the old value.
MC_FUNCTION uint counter_add(Counter* counter, uint amount) {
  return atomicAdd(counter, amount);
}

MC_FUNCTION void counter_or(Counter* counter, uint bits) {
  atomicOr(counter, bits);
}
