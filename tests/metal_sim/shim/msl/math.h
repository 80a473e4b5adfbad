// Scalar maths, and integer functions.
#pragma once

#include "types.h"

namespace sim {

// Moves a normal number by up to 3 ulp. The error depends on the value alone, so modes agree.
inline float approximate(float exact) {
  uint bits = as_type<uint>(exact);
  uint exponent = bits >> 23 & 0xffu;
  bool has_room = exponent > 1 && exponent < 254;
  return has_room ? as_type<float>(bits + (bits * 2654435761u >> 16) % 7 - 3) : exact;
}

}  // namespace sim

// The C library's function, under a name that the compiler does not fold: that could round
// differently from one mode to the next.
#define SIM_LIBM(name, parameters)                 \
  namespace sim {                                  \
  float libm_##name parameters __asm__(#name "f"); \
  }

// The bare name is the fast variant, as in Metal.
#define SIM_PRECISE_AND_FAST(name, parameters, exact) \
  namespace metal::precise {                          \
  inline float name parameters {                      \
    return exact;                                     \
  }                                                   \
  }                                                   \
  namespace metal::fast {                             \
  inline float name parameters {                      \
    return sim::approximate(exact);                   \
  }                                                   \
  }                                                   \
  namespace metal {                                   \
  inline float name parameters {                      \
    return sim::approximate(exact);                   \
  }                                                   \
  }

#define SIM_UNARY(name)                                      \
  SIM_LIBM(name, (float))                                    \
  SIM_PRECISE_AND_FAST(name, (float x), sim::libm_##name(x)) \
  namespace metal {                                          \
  inline half name(half x) {                                 \
    return half(name(float(x)));                             \
  }                                                          \
  }

#define SIM_BINARY(name)         \
  SIM_LIBM(name, (float, float)) \
  SIM_PRECISE_AND_FAST(name, (float x, float y), sim::libm_##name(x, y))

SIM_UNARY(exp)
SIM_UNARY(exp2)
SIM_UNARY(log)
SIM_UNARY(log2)
SIM_UNARY(sqrt)
SIM_UNARY(tanh)
SIM_BINARY(atan2)
SIM_BINARY(pow)
SIM_PRECISE_AND_FAST(divide, (float x, float y), x / y)
SIM_PRECISE_AND_FAST(rsqrt, (float x), 1.0f / sim::libm_sqrt(x))

namespace metal {

#define SIM_EXACT_UNARY(name)      \
  inline float name(float x) {     \
    return __builtin_##name##f(x); \
  }                                \
  inline half name(half x) {       \
    return half(name(float(x)));   \
  }

SIM_EXACT_UNARY(fabs)
SIM_EXACT_UNARY(rint)
SIM_EXACT_UNARY(round)
SIM_EXACT_UNARY(floor)
SIM_EXACT_UNARY(ceil)
SIM_EXACT_UNARY(trunc)

inline float fma(float a, float b, float c) {
  return __builtin_fmaf(a, b, c);
}
inline float ldexp(float x, int exponent) {
  return __builtin_ldexpf(x, exponent);
}
inline float copysign(float x, float sign) {
  return __builtin_copysignf(x, sign);
}
inline bool signbit(float x) {
  return as_type<int>(x) < 0;
}

// A NaN loses to a number in both.
#define SIM_FLOAT_FUNCTIONS(T)             \
  inline bool isnan(T x) {                 \
    return x != x;                         \
  }                                        \
  inline bool isinf(T x) {                 \
    return fabs(float(x)) == INFINITY;     \
  }                                        \
  inline bool isfinite(T x) {              \
    return fabs(float(x)) < INFINITY;      \
  }                                        \
  inline T abs(T x) {                      \
    return fabs(x);                        \
  }                                        \
  inline T fmin(T a, T b) {                \
    return b < a || a != a ? b : a;        \
  }                                        \
  inline T fmax(T a, T b) {                \
    return b > a || a != a ? b : a;        \
  }                                        \
  inline T min(T a, T b) {                 \
    return fmin(a, b);                     \
  }                                        \
  inline T max(T a, T b) {                 \
    return fmax(a, b);                     \
  }                                        \
  inline T clamp(T x, T low, T high) {     \
    return min(max(x, low), high);         \
  }                                        \
  inline T select(T a, T b, bool second) { \
    return second ? b : a;                 \
  }

SIM_FLOAT_FUNCTIONS(float)
SIM_FLOAT_FUNCTIONS(half)

// Overloads and not templates, so that mixed arguments are ambiguous, as they are in Metal.
#define SIM_INTEGER_FUNCTIONS(T, Unsigned)                  \
  inline T abs(T x) {                                       \
    return x < 0 ? T(-x) : x;                               \
  }                                                         \
  inline T min(T a, T b) {                                  \
    return b < a ? b : a;                                   \
  }                                                         \
  inline T max(T a, T b) {                                  \
    return b > a ? b : a;                                   \
  }                                                         \
  inline T clamp(T x, T low, T high) {                      \
    return min(max(x, low), high);                          \
  }                                                         \
  inline T select(T a, T b, bool second) {                  \
    return second ? b : a;                                  \
  }                                                         \
  inline T clz(T x) {                                       \
    return __builtin_clzg(Unsigned(x), int(8 * sizeof(T))); \
  }                                                         \
  inline T ctz(T x) {                                       \
    return __builtin_ctzg(Unsigned(x), int(8 * sizeof(T))); \
  }                                                         \
  inline T popcount(T x) {                                  \
    return __builtin_popcountg(Unsigned(x));                \
  }

SIM_INTEGER_FUNCTIONS(short, ushort)
SIM_INTEGER_FUNCTIONS(ushort, ushort)
SIM_INTEGER_FUNCTIONS(int, uint)
SIM_INTEGER_FUNCTIONS(uint, uint)
SIM_INTEGER_FUNCTIONS(long, ulong)
SIM_INTEGER_FUNCTIONS(ulong, ulong)

inline int mulhi(int a, int b) {
  return int(long(a) * b >> 32);
}
inline uint mulhi(uint a, uint b) {
  return uint(ulong(a) * b >> 32);
}
inline uint rotate(uint x, uint left) {
  return __builtin_rotateleft32(x, left);
}

}  // namespace metal
