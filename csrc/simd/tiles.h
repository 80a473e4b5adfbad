// Passes over one tile of logits.
#pragma once

#include <type_traits>

#include "floats.h"

namespace mlx_commit::MLX_COMMIT_ISA {

// A tile stays in the first-level cache between its passes, and is short enough to sum in float32.
constexpr int kTile = 2048;
// A tile's length is a multiple of this: the four vectors of a step at the widest.
constexpr int kBlock = 64;

// Fetches some of the next tile, while the arithmetic of this one hides the wait.
template <typename T, int kCount = 2 * kLanes, int kPerTile = kTile>
ALWAYS_INLINE void prefetch_next_tile(const T* values) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(values) + kPerTile * sizeof(T);
  for (unsigned line = 0; line < kCount * sizeof(T); line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
  }
}

// A mask of the lanes whose bit is set, of those from the bit `first` of a word.
template <typename Lane, int kCount>
ALWAYS_INLINE auto bits_as_lanes(uint32_t word, int first) {
  constexpr int kBits = 8 * sizeof(Lane);
  using Lanes = Vector<Lane, kCount>;
  Lanes own, is_upper;
  for (int lane = 0; lane < kCount; ++lane) {
    own[lane] = Lane{1} << (first + lane) % kBits;
    is_upper[lane] = (first + lane) / kBits;
  }
  const Lanes lower = Lanes{} + static_cast<Lane>(word),
              upper = Lanes{} + static_cast<Lane>(word >> 16);
  const Lanes bits = kCount > kBits ? (is_upper ? upper : lower) : first < kBits ? lower : upper;
  return (bits & own) == own;
}

// Copies 32 values, with -inf wherever a bit of `kept` is 0.
template <typename T>
ALWAYS_INLINE void copy_masked(const T* values, uint32_t kept, T* copy) {
  using Lane = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  constexpr int kCount = sizeof(Floats) / sizeof(T);
  using Lanes = Vector<Lane, kCount>;
  constexpr Lane kBarred = sizeof(T) == 4 ? 0xff800000 : std::is_same_v<T, Half> ? 0xfc00 : 0xff80;
  const Lanes barred = Lanes{} + kBarred;
#pragma GCC unroll 8
  for (int i = 0; i < 32; i += kCount) {
#if USE_AVX512
    const __m512i others = bit_cast<__m512i>(barred);
    store(copy + i, sizeof(T) == 2 ? _mm512_mask_loadu_epi16(others, kept, values)
                                   : _mm512_mask_loadu_epi32(others, kept >> i, values + i));
#else
    store(copy + i, bits_as_lanes<Lane, kCount>(kept, i) ? load<Lanes>(values + i) : barred);
#endif
  }
}

// The next two take whole blocks. This one masks them as copy_masked does.
template <typename T>
ALWAYS_INLINE void copy_masked(const T* values, int length, const uint32_t* kept, T* copy) {
  for (int i = 0; i < length; i += 32) {
    prefetch_next_tile<T, 32>(values + i);
    copy_masked(values + i, *kept++, copy + i);
  }
}

template <typename T>
ALWAYS_INLINE void copy_as_floats(const T* values, int length, float* copy) {
  for (int i = 0; i < length; i += kBlock) {
    prefetch_next_tile<T, kBlock>(values + i);
#pragma GCC unroll 16
    for (int j = 0; j < kBlock; j += kLanes) {
      store(copy + i + j, load_floats(values + i + j));
    }
  }
}

// Appends a tile's logits from floor to ceiling, in any order. It may write a vector past the end.
template <typename T>
__attribute__((noinline)) float* append_between(const T* values, int length, float floor,
                                                float ceiling, float* end) {
  for (int i = 0; i < length; i += 2 * kLanes) {
    prefetch_next_tile(values + i);
    const Pair x = load_unordered(values + i);
    end = append_between(x.first, splat(floor), splat(ceiling), end);
    end = append_between(x.second, splat(floor), splat(ceiling), end);
  }
  return end;
}

// Some of a tile's logits, followed by two vectors of -inf.
struct Picked {
  alignas(64) float values[kTile + kBlock];
  int length = 0;

  Picked() {}

  // Those from floor to ceiling.
  template <typename T>
  Picked(const T* tile, int tile_length, float floor, float ceiling) {
    length = append_between(tile, tile_length, floor, ceiling, values) - values;
    pad();
  }

  void pad() {
    store(values + length, splat(-kInfinity));
    store(values + length + kLanes, splat(-kInfinity));
  }
};

struct Range {
  float low, high;  // at least one of them is NaN if any value is
};

// Compares the values' bits as integers, which takes 16-bit floats two to a lane, and which, unlike
// a float maximum, cannot lose a NaN.
template <typename Signed, typename Unsigned, typename T>
ALWAYS_INLINE Range range_as(const T* values, int length, bool prefetches) {
  constexpr int kCount = sizeof(Floats) / sizeof(T);
  using Signeds = Vector<Signed, kCount>;
  using Unsigneds = Vector<Unsigned, kCount>;
  Signeds signed_max = ~Signeds{};  // Only its sign matters if no value is positive.
  Unsigneds unsigned_max = {};
  for (int i = 0; i < length; i += 2 * kCount) {
    for (int ahead = 0; prefetches && ahead < 2 * kCount; ahead += 2 * kLanes) {
      prefetch_next_tile(values + i + ahead);
    }
    const auto a = load<Unsigneds>(values + i), b = load<Unsigneds>(values + i + kCount);
    signed_max = max(signed_max, max(bit_cast<Signeds>(a), bit_cast<Signeds>(b)));
    unsigned_max = max(unsigned_max, max(a, b));
  }
  const Signed most_positive = reduce_max(signed_max);
  const Signed most_negative = reduce_max(unsigned_max);

  // With only one sign present, the other end of the range is the value nearest to zero.
  Signed nearest_zero = 0;
  if (most_positive < 0 || most_negative >= 0) {
    Unsigneds unsigned_min = unsigned_max;
    for (int i = 0; i < length; i += 2 * kCount) {
      unsigned_min =
          min(unsigned_min, min(load<Unsigneds>(values + i), load<Unsigneds>(values + i + kCount)));
    }
    nearest_zero = reduce_min(unsigned_min);
  }
  return {to_float(bit_cast<T>(most_negative < 0 ? most_negative : nearest_zero)),
          to_float(bit_cast<T>(most_positive >= 0 ? most_positive : nearest_zero))};
}

template <typename T>
ALWAYS_INLINE Range range_of(const T* values, int length, bool prefetches = false) {
  if constexpr (sizeof(T) == 2) {
    return range_as<int16_t, uint16_t>(values, length, prefetches);
  } else {
    return range_as<int32_t, uint32_t>(values, length, prefetches);
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
