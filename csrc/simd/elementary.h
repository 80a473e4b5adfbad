// Exponentials, logarithms and tanh on vectors. The coefficients are minimax fits.
#pragma once

#include "vector.h"

namespace mlx_commit::MLX_COMMIT_ISA {

constexpr double kLn2 = 0.6931471805599453;
constexpr float kLog2E = 1.44269504f;
// The exponentials take powers of two from minus this to plus this.
constexpr float kMaxPower = 125;

template <typename... Rest>
ALWAYS_INLINE Floats polynomial(Floats x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return fma(polynomial(x, rest...), x, splat(constant));
  }
}

// 2^(x * scale), given a function for 2^f on [-1/2, 1/2].
template <typename Fractional>
ALWAYS_INLINE Floats exp2_with(Floats x, Floats scale, Fractional fractional) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  const Floats rounder = splat(0x1.8p23f);
  const Floats rounded = fma(x, scale, rounder);
  const Floats power = fractional(fma(x, scale, rounder - rounded));
  return bit_cast<Floats>(bit_cast<Words>(power) + (bit_cast<Words>(rounded) << 23));
}

// kExpUnit * 2^(x * scale), with a relative error of 3.3e-6. Leaving the unit free lets a quartic
// take three operations instead of four. Its constants make it exactly kExpUnit at 0, fused or not.
constexpr float kQuarticRoot = 12.390625f;
constexpr float kQuarticOffset = -50.365478515625f;
constexpr float kExpUnit = kQuarticRoot * kQuarticRoot + kQuarticOffset;

ALWAYS_INLINE Floats quick_exp2(Floats x, Floats scale) {
  return exp2_with(x, scale, [](Floats f) {
    const Floats even = fma(f, f, splat(kQuarticRoot));
    return fma(fma(f, splat(5.7707686f), even), even, splat(kQuarticOffset));
  });
}

// Within an ulp or two. Results beyond 2^+-kMaxPower are clamped.
ALWAYS_INLINE Floats exp(Floats x) {
  const Floats limit = splat(kMaxPower / kLog2E);
  return exp2_with(min(max(x, -limit), limit), splat(kLog2E), [](Floats f) {
    return polynomial(f, 1.0f, 0.693147203f, 0.240226479f, 0.0555033246f, 0.00961843735f,
                      0.00133988779f, 0.000153533715f);
  });
}

// Of a positive normal number: split off a power of two, then log m = 2 atanh((m - 1) / (m + 1)).
ALWAYS_INLINE Floats log(Floats x) {
  constexpr uint32_t kRootHalf = 0x3f3504f3;
  const Ints exponent = bit_cast<Ints>(bit_cast<Words>(x) - kRootHalf) >> 23;
  const Floats m = bit_cast<Floats>(bit_cast<Words>(x) - (bit_cast<Words>(exponent) << 23));
  const Floats s = (m - 1.0f) / (m + 1.0f);
  const Floats series = s * polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  return fma(__builtin_convertvector(exponent, Floats), splat(kLn2), series);
}

// The next two give tanh / kTanhUnit, which saves a multiplication. Their error is 2.4e-7.
constexpr double kTanhUnit = 5.3464325472530145;
constexpr float kNearTanhLimit = 2;

// Of x / cap, up to kNearTanhLimit in size. The cap is folded into the constants, which leaves the
// result divided by it.
class NearTanh {
 public:
  explicit constexpr NearTanh(double cap)
      : numerator_(11.481921129458101 * cap * cap),
        linear_(29.01918740126327 * cap * cap),
        constant_(65.5232722277807 * cap * cap * cap * cap),
        slope_(0.01180636421392747 / (cap * cap)) {}

  ALWAYS_INLINE Floats operator()(Floats x) const {
    const Floats square = x * x;
    return x * ((square + numerator_) / fma(square + linear_, square, splat(constant_)) + slope_);
  }

 private:
  float numerator_, linear_, constant_, slope_;
};

ALWAYS_INLINE Floats any_tanh(Floats y) {
  constexpr NearTanh near_tanh(1);
  const Ints is_far = abs(y) > kNearTanhLimit;
  if (!any(is_far)) {
    return near_tanh(y);
  }
  const Floats e = exp(-2.0f * abs(y));
  const Floats size = fma(e / (1.0f + e), splat(-2 / kTanhUnit), splat(1 / kTanhUnit));
  return is_far ? (y < 0 ? -size : size) : near_tanh(y);
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
