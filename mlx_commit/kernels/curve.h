// From a logit to its gap: the base-2 logarithm of its weight, where a peak's weight is 1.
//
// With a softcap c, subtracting two tanh values would lose the gap to rounding. Instead, with
// u = exp(2 (x - peak) / c), q = sigmoid(2 peak / c) and p = 1 - q,
//
//   tanh(x / c) - tanh(peak / c) = 2 q p (u - 1) / (q u + p),
//
// which takes one exp2 and one reciprocal, and is accurate relative to the gap.

#include "logits.h"

#define MC_LN2 0.693147180559945309f
#define MC_LOG2E 1.44269504088896341f
// The gap of a weight that is 0 in float32. It stands for -inf, which 0 cannot multiply.
#define MC_NO_WEIGHT (-200.0f)

struct Curve {
  float softcap;
  float temperature;
  float origin;
  float slope;  // of the gap at the origin
  float rate;   // of log2(u)
  float amplitude;
  float q;
  float p;
  bool saturates;  // the peak is past the origin, where the softcap is flat
};

// `temperature` must be positive.
MC_FUNCTION Curve curve_from(float peak, float temperature, float softcap) {
  Curve curve =
      Curve{softcap, temperature, peak == -infinity() ? 0.0f : peak, 0, 0, 0, 0, 0, false};
  curve.slope = within(MC_LOG2E / temperature, 1.2e-38f, largest_float());
  if (softcap != 0) {
    // In float32, tanh is 1 from here on.
    curve.origin = at_most(curve.origin, at_most(10 * softcap, largest_float()));
    curve.saturates = peak > curve.origin;
    const float odds = precise_exp(2 * at_least(curve.origin / softcap, -20.0f));
    curve.p = 1 / (1 + odds);
    curve.q = odds * curve.p;
    curve.slope *= at_most(4 * curve.q * curve.p, 1.0f);
    curve.rate = 2 * MC_LOG2E / softcap;
    curve.amplitude = at_most(curve.slope * (0.5f * softcap), largest_float());
  }
  return curve;
}

MC_FUNCTION float plain_gap(Curve curve, float x) {
  return at_least((x - curve.origin) * curve.slope, MC_NO_WEIGHT);
}

// For `x` above -inf and up to the origin.
MC_FUNCTION float unbounded_capped_gap(Curve curve, float x) {
  const float below = x - curve.origin;
  const float z = below * curve.rate;
  const float u = fast_exp2(z);
  // Near the origin u - 1 cancels, so it comes from its series.
  const float series = multiply_add(
      z, multiply_add(z, curve.slope * (MC_LN2 * MC_LN2 / 6), curve.slope * (MC_LN2 / 2)),
      curve.slope);
  const float scaled =
      z > -0.045f ? below * series : multiply_add(curve.amplitude, u, -curve.amplitude);
  return fast_divide(scaled, multiply_add(curve.q, u, curve.p));
}

MC_FUNCTION float capped_gap(Curve curve, float x) {
  const float gap = unbounded_capped_gap(curve, x);
  return x == -infinity() ? MC_NO_WEIGHT : at_least(gap, MC_NO_WEIGHT);
}

MC_FUNCTION float gap_of(Curve curve, float x) {
  return curve.softcap != 0 ? capped_gap(curve, at_most(x, curve.origin)) : plain_gap(curve, x);
}

MC_FUNCTION void to_gaps(Curve curve, MC_IN_THREAD float* x) {
  if (curve.saturates) {
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      x[i] = at_most(x[i], curve.origin);
    }
  }
  if (curve.softcap != 0) {
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      x[i] = capped_gap(curve, x[i]);
    }
  } else {
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      x[i] = plain_gap(curve, x[i]);
    }
  }
}

// Exactly 0 and 1 at the two ends, whatever the fast exp2 gives there.
MC_FUNCTION float weight_of(float gap) {
  return gap <= MC_NO_WEIGHT ? 0.0f : gap >= 0 ? 1.0f : fast_exp2(gap);
}

// The logit whose weight is `share`, which is below 1. It is -inf if a softcap keeps all above.
MC_FUNCTION float logit_weighing(Curve curve, float share) {
  if (curve.softcap == 0) {
    return curve.origin + curve.temperature * precise_log(share);
  }
  const float gap = precise_log(share) * MC_LOG2E;
  const float denominator = curve.amplitude - gap * curve.q;
  const float u = (curve.amplitude + gap * curve.p) / denominator;
  if (!(u > 0)) {
    return -infinity();
  }
  return curve.origin + 0.5f * curve.softcap * log_below_one(u, gap / denominator);
}

MC_FUNCTION float min_p_cutoff(Curve curve, float peak, float min_p) {
  return min_p == 0 ? -infinity() : min_p < 1 ? at_most(logit_weighing(curve, min_p), peak) : peak;
}
