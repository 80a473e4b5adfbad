// Vectors as wide as the instruction set that this folder is being compiled for.
//
// Everything here lives in a namespace of that set's own, and uses no inline code from the standard
// library: the linker keeps one copy of a shared function, and it might keep the AVX-512 one.
#pragma once

#include <float.h>
#include <stdint.h>

#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))

namespace mlx_commit::MLX_COMMIT_ISA {

// The width can be set apart from the instructions, so that any machine can test the widest logic.
#if defined(MLX_COMMIT_LANES)
constexpr int kLanes = MLX_COMMIT_LANES;
#elif defined(__AVX512F__)
#define USE_AVX512 1
constexpr int kLanes = 16;
#elif defined(__AVX2__)
#define USE_AVX2 1
constexpr int kLanes = 8;
#elif defined(__aarch64__)
#define USE_NEON 1
constexpr int kLanes = 4;
#else
#define USE_SSE2 __SSE2__
constexpr int kLanes = 4;
#endif

constexpr float kInfinity = __builtin_inff();
constexpr float kNan = __builtin_nanf("");

template <typename T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <typename T, int kCount = kLanes>
using Vector = typename VectorOf<T, kCount>::type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;  // also the masks that comparisons give
using Words = Vector<uint32_t>;

template <typename To, typename From>
ALWAYS_INLINE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

template <typename V>
ALWAYS_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <typename V>
ALWAYS_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

ALWAYS_INLINE Floats splat(float value) {
  return value - Floats{};
}

// Both give their second argument if either is NaN.
template <typename T>
ALWAYS_INLINE T max(T a, T b) {
  return a > b ? a : b;
}
template <typename T>
ALWAYS_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
ALWAYS_INLINE auto is_nan(T value) {
  return value != value;
}

ALWAYS_INLINE Floats abs(Floats x) {
  return bit_cast<Floats>(bit_cast<Ints>(x) & INT32_MAX);
}

ALWAYS_INLINE Floats zero_unless(Ints mask, Floats x) {
  return bit_cast<Floats>(bit_cast<Ints>(x) & mask);
}

// The compiler is told not to fuse by itself, so that a formula rounds alike wherever it is
// inlined.
ALWAYS_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if USE_AVX512
  return _mm512_fmadd_ps(a, b, c);
#elif USE_AVX2
  return _mm256_fmadd_ps(a, b, c);
#elif USE_NEON
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Built lane by lane: a cast through memory would keep the caller's accumulator out of registers.
template <typename T, int kFirst, typename V, int... kIndex>
ALWAYS_INLINE auto lanes_from(V value, std::integer_sequence<int, kIndex...>) {
  return Vector<T, sizeof...(kIndex)>{value[kFirst + kIndex]...};
}

// Folds the lanes of a vector pairwise.
template <typename V, typename Combine>
ALWAYS_INLINE auto reduce(V value, Combine combine) {
  auto first = value[0];
  using T = decltype(first);
  constexpr int kHalf = sizeof(V) / sizeof(T) / 2;
  if constexpr (kHalf == 1) {
    return combine(first, T(value[1]));
  } else {
    constexpr std::make_integer_sequence<int, kHalf> kIndices;
    return reduce(combine(lanes_from<T, 0>(value, kIndices), lanes_from<T, kHalf>(value, kIndices)),
                  combine);
  }
}

template <typename V>
ALWAYS_INLINE auto reduce_sum(V value) {
  return reduce(value, [](auto a, auto b) { return a + b; });
}
template <typename V>
ALWAYS_INLINE auto reduce_max(V value) {
  return reduce(value, [](auto a, auto b) { return max(a, b); });
}
template <typename V>
ALWAYS_INLINE auto reduce_min(V value) {
  return reduce(value, [](auto a, auto b) { return min(a, b); });
}

ALWAYS_INLINE bool any(Ints mask) {
#if USE_AVX512
  return _mm512_movepi32_mask(bit_cast<__m512i>(mask));
#elif USE_AVX2
  return _mm256_movemask_ps(bit_cast<Floats>(mask));
#elif USE_SSE2
  return _mm_movemask_ps(bit_cast<Floats>(mask));
#elif USE_NEON
  return vmaxvq_u32(bit_cast<Words>(mask));
#else
  return reduce_min(mask);
#endif
}

#if USE_AVX2 || USE_NEON
// For each mask, the indices of its lanes' parts: a lane is one part on AVX2, and four bytes on
// NEON.
template <int kParts>
struct Permutations {
  uint8_t of[1 << kLanes][kLanes * kParts] = {};
  constexpr Permutations() {
    for (int mask = 0; mask < 1 << kLanes; ++mask) {
      for (int part = 0, count = 0; part < kLanes * kParts; ++part) {
        if (mask >> part / kParts & 1) {
          of[mask][count++] = part;
        }
      }
    }
  }
};
template <int kParts>
inline constexpr Permutations<kParts> kPermutations;
#endif

#if USE_AVX512
ALWAYS_INLINE float* append_if(__mmask16 bits, Floats x, float* end) {
  _mm512_storeu_ps(end, _mm512_maskz_compress_ps(bits, x));
  return end + __builtin_popcount(bits);
}
#endif

// Appends the lanes under the mask and returns the new end. It may write a whole vector.
ALWAYS_INLINE float* append_if(Ints mask, Floats x, float* end) {
#if USE_AVX512
  return append_if(_mm512_movepi32_mask(bit_cast<__m512i>(mask)), x, end);
#elif USE_AVX2
  const unsigned bits = _mm256_movemask_ps(bit_cast<Floats>(mask));
  const __m128i lanes =
      _mm_loadl_epi64(reinterpret_cast<const __m128i*>(kPermutations<1>.of[bits]));
  _mm256_storeu_ps(end, _mm256_permutevar8x32_ps(x, _mm256_cvtepu8_epi32(lanes)));
  return end + __builtin_popcount(bits);
#elif USE_NEON
  const unsigned bits = vaddvq_s32(mask & Ints{1, 2, 4, 8});
  store(end, vqtbl1q_u8(bit_cast<uint8x16_t>(x), vld1q_u8(kPermutations<4>.of[bits])));
  return end - vaddvq_s32(mask);
#else
  if (any(mask)) {
    for (int lane = 0; lane < kLanes; ++lane) {
      *end = x[lane];
      end -= mask[lane];
    }
  }
  return end;
#endif
}

// Appends the lanes from floor to ceiling.
ALWAYS_INLINE float* append_between(Floats x, Floats floor, Floats ceiling, float* end) {
#if USE_AVX512
  // Written as vectors, the mask would go through a vector register and back.
  const __mmask16 reaches = _mm512_cmp_ps_mask(x, floor, _CMP_GE_OQ);
  return append_if(_mm512_mask_cmp_ps_mask(reaches, x, ceiling, _CMP_LE_OQ), x, end);
#else
  return append_if((x >= floor) & (x <= ceiling), x, end);
#endif
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
