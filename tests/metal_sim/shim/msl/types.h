// Address spaces, scalar types and their limits.
#pragma once

#include "../../runtime/abi.h"

// The lint compiles as C++ for OpenCL, which has Metal's address spaces under other names. To
// run, a kernel is plain C++ with one flat memory.
#ifdef __OPENCL_CPP_VERSION__
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define SIM_LINT
#define device __global
#define threadgroup __local
#define thread __private
// Reserved in Metal only.
#define vertex __kernel
#define fragment __kernel
// Reserved in OpenCL only.
#define local msl_local
#define global msl_global
#define generic msl_generic
// Metal's built-in types are classes here, and OpenCL does not copy those out of constant memory.
#define SIM_COPY_FROM_CONSTANT(Type)      \
  Type(const Type&) = default;            \
  Type& operator=(const Type&) = default; \
  Type& operator=(const __constant Type&);
#else
#define device
#define threadgroup
#define thread
#define constant
#define SIM_COPY_FROM_CONSTANT(Type)
using half = _Float16;
#endif

#define METAL_FUNC inline

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using uint64_t = ulong;
using size_t = ulong;
using ptrdiff_t = long;
using uintptr_t = ulong;

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define INT_MAX __INT_MAX__
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xffffffffu
#define M_LN2_F 0.693147180559945309417f
#define M_LOG2E_F 1.44269504088896340736f

// It sees only its own copy, and guarding that would slow every kernel.
template <typename To, typename From>
__attribute__((no_sanitize("address"))) To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
#ifdef SIM_LINT
  return To();
#else
  return __builtin_bit_cast(To, from);
#endif
}

// As in Metal, it converts to float implicitly, and from float only by a cast.
struct bfloat {
  bfloat() = default;
  explicit constexpr bfloat(float value) : bits_(round(__builtin_bit_cast(uint, value))) {}
  constexpr operator float() const { return widen(bits_); }
  constexpr bfloat operator-() const { return bfloat(-float(*this)); }
  SIM_COPY_FROM_CONSTANT(bfloat)
#ifdef SIM_LINT
  constexpr bfloat(const bfloat& other) __constant : bits_(other.bits_) {}
  constexpr bfloat(const __constant bfloat& other) : bits_(other.bits_) {}
  constexpr operator float() const __constant { return widen(bits_); }
#endif

 private:
  static constexpr float widen(uint bits) { return __builtin_bit_cast(float, bits << 16); }
  static constexpr ushort round(uint bits) {
    bool is_nan = (bits & 0x7fffffffu) > 0x7f800000u;
    return is_nan ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  }

  ushort bits_;
};

namespace metal {

template <bool, typename T = void>
struct enable_if {};
template <typename T>
struct enable_if<true, T> {
  using type = T;
};
template <bool condition, typename T = void>
using enable_if_t = typename enable_if<condition, T>::type;

template <typename A, typename B>
constexpr constant bool is_same_v = __is_same(A, B);

template <typename T>
struct numeric_limits {
  static constexpr T max() { return T(-1) < T(0) ? T((1ul << (8 * sizeof(T) - 1)) - 1) : T(-1); }
  static constexpr T min() { return T(-1) < T(0) ? T(-max() - 1) : T(0); }
  static constexpr T lowest() { return min(); }
};

#define SIM_FLOAT_LIMITS(T, largest)                      \
  template <>                                             \
  struct numeric_limits<T> {                              \
    static constexpr T max() { return T(largest); }       \
    static constexpr T lowest() { return T(-largest); }   \
    static constexpr T infinity() { return T(INFINITY); } \
    static constexpr T quiet_NaN() { return T(NAN); }     \
  };

SIM_FLOAT_LIMITS(float, FLT_MAX)
SIM_FLOAT_LIMITS(half, 65504.0f)
SIM_FLOAT_LIMITS(bfloat, 0x1.fep127f)

}  // namespace metal
