// Vectors, with their components, conversions and arithmetic, but no swizzles.
#pragma once

#include "types.h"

namespace sim {

template <typename T, int N>
struct Components;

template <typename T>
struct alignas(2 * sizeof(T)) Components<T, 2> {
  T x, y;
};

template <typename T>
struct alignas(4 * sizeof(T)) Components<T, 3> {
  T x, y, z;
};

template <typename T>
struct alignas(4 * sizeof(T)) Components<T, 4> {
  T x, y, z, w;
};

}  // namespace sim

namespace metal {

template <typename T, int N>
struct vec : sim::Components<T, N> {
  using Element = T;

  vec() = default;
  vec(T x, T y) : sim::Components<T, 2>{x, y} {}
  vec(T x, T y, T z) : sim::Components<T, 3>{x, y, z} {}
  vec(T x, T y, T z, T w) : sim::Components<T, 4>{x, y, z, w} {}
  vec(vec<T, 2> low, vec<T, 2> high) : vec(low.x, low.y, high.x, high.y) {}

  vec(T value) {
    for (int i = 0; i < N; ++i) {
      (*this)[i] = value;
    }
  }

  template <typename U>
  explicit vec(vec<U, N> other) {
    for (int i = 0; i < N; ++i) {
      (*this)[i] = T(other[i]);
    }
  }

  SIM_COPY_FROM_CONSTANT(vec)
#ifdef SIM_LINT
  vec(const __constant vec&);
  thread T& operator[](int index);
  T operator[](int index) const;
  T operator[](int index) const __constant;
#else
  // Indexing an array type lets UBSan check the bound.
  T& operator[](int index) { return reinterpret_cast<T(&)[N]>(*this)[index]; }
  T operator[](int index) const { return reinterpret_cast<const T(&)[N]>(*this)[index]; }
#endif
};

#define SIM_VECTOR_OPERATOR(op)                                       \
  template <typename T, int N>                                        \
  vec<T, N> operator op(vec<T, N> a, vec<T, N> b) {                   \
    for (int i = 0; i < N; ++i) {                                     \
      a[i] = T(a[i] op b[i]);                                         \
    }                                                                 \
    return a;                                                         \
  }                                                                   \
  template <typename T, int N>                                        \
  vec<T, N> operator op(vec<T, N> a, typename vec<T, N>::Element b) { \
    return a op vec<T, N>(b);                                         \
  }                                                                   \
  template <typename T, int N>                                        \
  vec<T, N> operator op(typename vec<T, N>::Element a, vec<T, N> b) { \
    return vec<T, N>(a) op b;                                         \
  }                                                                   \
  template <typename T, int N, typename Operand>                      \
  void operator op## = (thread vec<T, N> & a, Operand b) {            \
    a = a op b;                                                       \
  }

SIM_VECTOR_OPERATOR(+)
SIM_VECTOR_OPERATOR(-)
SIM_VECTOR_OPERATOR(*)
SIM_VECTOR_OPERATOR(/)
SIM_VECTOR_OPERATOR(&)
SIM_VECTOR_OPERATOR(|)
SIM_VECTOR_OPERATOR(^)
SIM_VECTOR_OPERATOR(<<)
SIM_VECTOR_OPERATOR(>>)

}  // namespace metal

#define SIM_VECTOR_NAMES(T)      \
  using T##2 = metal::vec<T, 2>; \
  using T##3 = metal::vec<T, 3>; \
  using T##4 = metal::vec<T, 4>;

SIM_VECTOR_NAMES(uchar)
SIM_VECTOR_NAMES(short)
SIM_VECTOR_NAMES(ushort)
SIM_VECTOR_NAMES(int)
SIM_VECTOR_NAMES(uint)
SIM_VECTOR_NAMES(half)
SIM_VECTOR_NAMES(bfloat)
SIM_VECTOR_NAMES(float)
