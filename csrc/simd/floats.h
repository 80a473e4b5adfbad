// Reading and writing the 16-bit float formats.
#pragma once

#include "vector.h"

namespace mlx_commit::MLX_COMMIT_ISA {

struct Half {
  uint16_t bits;
};
struct Bfloat {
  uint16_t bits;
};

ALWAYS_INLINE float to_float(float value) {
  return value;
}
ALWAYS_INLINE float to_float(Bfloat value) {
  return bit_cast<float>(uint32_t{value.bits} << 16);
}

// Written so that it serves both one value and a vector of them.
template <typename Result, typename Bits>
ALWAYS_INLINE Result half_bits_to_float(Bits bits) {
  const Bits magnitude = (bits & 0x7fffu) << 13;
  const Bits finite = bit_cast<Bits>(bit_cast<Result>(magnitude) * 0x1p112f);
  const Bits widened = magnitude >= (0x7c00u << 13) ? magnitude | 0x7f800000u : finite;
  return bit_cast<Result>(widened | (bits & 0x8000u) << 16);
}

ALWAYS_INLINE float to_float(Half value) {
  return half_bits_to_float<float>(uint32_t{value.bits});
}

ALWAYS_INLINE Words load_widened(const void* from) {
#if USE_AVX512
  return bit_cast<Words>(_mm512_cvtepu16_epi32(load<__m256i>(from)));
#elif USE_AVX2
  return bit_cast<Words>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
#elif USE_NEON
  return vmovl_u16(load<uint16x4_t>(from));
#else
  return __builtin_convertvector(load<Vector<uint16_t> >(from), Words);
#endif
}

ALWAYS_INLINE Ints load_bytes(const void* from) {
#if USE_AVX512
  return bit_cast<Ints>(_mm512_cvtepu8_epi32(load<__m128i>(from)));
#elif USE_AVX2
  return bit_cast<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#elif USE_NEON
  return bit_cast<Ints>(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
#else
  return __builtin_convertvector(load<Vector<uint8_t> >(from), Ints);
#endif
}

ALWAYS_INLINE Floats load_floats(const float* from) {
  return load<Floats>(from);
}

ALWAYS_INLINE Floats load_floats(const Bfloat* from) {
  return bit_cast<Floats>(load_widened(from) << 16);
}

ALWAYS_INLINE Floats load_floats(const Half* from) {
#if USE_AVX512
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif USE_AVX2
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif USE_NEON
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  return half_bits_to_float<Floats>(load_widened(from));
#endif
}

struct Pair {
  Floats first, second;
};

// Two vectors' worth of values, in any order.
template <typename T>
ALWAYS_INLINE Pair load_unordered(const T* from) {
  return {load_floats(from), load_floats(from + kLanes)};
}

ALWAYS_INLINE Pair load_unordered(const Bfloat* from) {
  const Words words = load<Words>(from);
  return {bit_cast<Floats>(words << 16), bit_cast<Floats>(words & 0xffff0000u)};
}

// The stores round to nearest even. They take any number, and the default NaN.
ALWAYS_INLINE void store_rounded(float* to, Floats x) {
  store(to, x);
}

// In the upper half of each word.
ALWAYS_INLINE Words bfloat_bits(Floats x) {
  const Words bits = bit_cast<Words>(x);
  return bits + 0x7fffu + (bits >> 16 & 1u);
}

// The counterpart of load_unordered.
ALWAYS_INLINE void store_unordered(Bfloat* to, Pair x) {
  store(to, bfloat_bits(x.first) >> 16 | (bfloat_bits(x.second) & 0xffff0000u));
}

ALWAYS_INLINE void store_rounded(Bfloat* to, Floats x) {
  const Words rounded = bfloat_bits(x) >> 16;
#if USE_AVX512
  store(to, _mm512_cvtepi32_epi16(bit_cast<__m512i>(rounded)));
#else
  store(to, __builtin_convertvector(rounded, Vector<uint16_t>));
#endif
}

ALWAYS_INLINE void store_rounded(Half* to, Floats x) {
#if USE_AVX512
  store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif USE_AVX2
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif USE_NEON
  store(to, vcvt_f16_f32(x));
#else
  const Floats size = min(abs(x), splat(0x1p16f));  // which rounds to infinity
  const Words bits = bit_cast<Words>(size);
  const Words normal = (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1u)) >> 13;
  // The last bit of 0.5 is worth 2^-24, which is the step between subnormal halves.
  const Words subnormal = bit_cast<Words>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
  const Words half = is_nan(x) ? Words{} + 0x7e00u : size < 0x1p-14f ? subnormal : normal;
  store(to, __builtin_convertvector(half | (bit_cast<Words>(x) >> 16 & 0x8000u), Vector<uint16_t>));
#endif
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
