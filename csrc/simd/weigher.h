// From logits to softmax weights.
//
// A logit's level is the logit itself, or with a softcap its tanh. Its gap is its level less the
// peak's, and its weight is kExpUnit * exp(gap * nats_per_level).
#pragma once

#include "elementary.h"
#include "logits.h"

namespace mlx_commit::MLX_COMMIT_ISA {

struct Weighed {
  Floats weight, gap;
};

struct Sums {
  double mass;    // of the weights
  double moment;  // of weight * gap
};

// How many terms a float32 lane adds up, which bounds its rounding error.
constexpr int kTermsPerSum = 32;

// Kept out of line, so that the registers are all its own. `tile` is what the values were made
// from.
template <typename T, typename Weigh, typename Source>
__attribute__((noinline)) Sums sum_weights(const T* values, int length, const Weigh weigh,
                                           const Source* tile) {
  constexpr int kStep = 2 * kLanes;
  Floats mass = {}, moment = {};
  for (int i = 0; i < length;) {
    Floats masses[2] = {}, moments[2] = {};
    for (const int end = min(i + kTermsPerSum * kStep, length); i < end; i += kStep) {
      prefetch_next_tile(tile + i);
      const Pair x = load_unordered(values + i);
      const Weighed a = weigh(x.first), b = weigh(x.second);
      masses[0] += a.weight;
      masses[1] += b.weight;
      moments[0] = fma(a.weight, a.gap, moments[0]);
      moments[1] = fma(b.weight, b.gap, moments[1]);
    }
    mass += masses[0] + masses[1];
    moment += moments[0] + moments[1];
  }
  return {reduce_sum(mass), reduce_sum(moment)};
}

template <typename T, typename Weigh>
ALWAYS_INLINE Sums sum_weights(const T* values, int length, const Weigh weigh) {
  return sum_weights(values, length, weigh, values);
}

struct SplitMass {
  double all = 0, above = 0;
};

class Weigher {
 public:
  Weigher(float softcap, float temperature, float cutoff)
      : softcap_(softcap),
        inverse_cap_(softcap ? 1 / softcap : 0),
        cutoff_(max(cutoff, -FLT_MAX)),
        scale_(min<double>((softcap ? softcap * kTanhUnit : 1.0) / temperature / kLn2, FLT_MAX)),
        widest_gap_(min<double>(kMaxPower / static_cast<double>(scale_), kWidestGap)),
        folded_tanh_(can_fold_cap() ? softcap : 1) {}

  float softcap() const { return softcap_; }
  bool is_capped() const { return softcap_ > 0; }
  double nats_per_level() const { return scale_ * kLn2; }
  float cutoff() const { return cutoff_; }
  float peak_level() const { return peak_level_; }
  // Logits below this have weight 0.
  float lowest() const { return lowest_; }

  void set_peak(float peak) {
    peak_ = peak;
    peak_level_ = is_capped() ? any_tanh(splat(peak * inverse_cap_))[0] : peak;
    weight_of_zero_ = __builtin_exp(min(-peak_level_ * nats_per_level(), 100.0));
    lowest_ = cutoff_;
    if (!is_capped()) {
      const float bound = peak - widest_gap_;
      // Rounding must not let in a gap that the exponential cannot take.
      const bool too_low = static_cast<double>(peak) - bound > widest_gap_;
      lowest_ = max(too_low ? __builtin_nextafterf(bound, peak) : bound, cutoff_);
    }
  }

  // Calls body(weigh), with a function from any logits to Weighed. The peak's weight is exact.
  template <typename Body>
  ALWAYS_INLINE auto with_function(Body body) const {
    const Floats scale = splat(scale_), peak = splat(peak_level_), lowest = splat(lowest_);
    if (!is_capped()) {
      return body([=](Floats x) {
        const Ints kept = x >= lowest;
        const Floats gap = zero_unless(kept, x - peak);
        return Weighed{zero_unless(kept, quick_exp2(gap, scale)), gap};
      });
    }
    const Floats inverse_cap = splat(inverse_cap_), lowest_gap = splat(-widest_gap_);
    return body([=](Floats x) {
      const Ints passes = x >= lowest;
      const Floats gap = min(any_tanh(zero_unless(passes, x) * inverse_cap) - peak, Floats{});
      const Ints kept = passes & (gap >= lowest_gap);
      return Weighed{zero_unless(kept, quick_exp2(gap, scale)), gap};
    });
  }

  float weight(float logit) const {
    return with_function([&](auto weigh) { return weigh(splat(logit)).weight[0]; });
  }

  Sums sum(const Picked& picked) const {
    return with_function(
        [&](auto weigh) { return sum_weights(picked.values, picked.length, weigh); });
  }

  bool can_sum_masked() const {
    return !is_capped() && cutoff_ == -FLT_MAX && widest_gap_ < kWidestGap;
  }

  // Sums the tokens of a whole tile that a mask keeps and some others, and finds their highest
  // logit on the way. The sums hold only if that proves to be no higher than the peak, and
  // they are not NaN. Tokens that have no weight are raised to one that adds nothing.
  template <typename T>
  __attribute__((noinline)) Sums sum_masked(const T* values, const uint32_t* kept,
                                            const Picked& others, float& high) const {
    const Floats scale = splat(scale_), peak = splat(peak_), lowest_gap = splat(-widest_gap_);
    // Two short loops overlap their iterations better than one long chain does.
    alignas(64) float gaps[2 * kTile + 2 * kLanes];
    Floats highs = splat(-kInfinity);
    const auto write_gaps = [&](Pair x, float* to) {
      highs = max(highs, max(x.first, x.second));
      store(to, max(lowest_gap, x.first - peak));
      store(to + kLanes, max(lowest_gap, x.second - peak));
    };
    for (int i = 0; i < kTile; i += kMaskWord) {
      T masked[kMaskWord];
      copy_masked(values + i, *kept++, masked);
#pragma GCC unroll 4
      for (int j = 0; j < kMaskWord; j += 2 * kLanes) {
        write_gaps(load_unordered(masked + j), gaps + i + j);
      }
    }
    for (int i = 0; i < others.length; i += 2 * kLanes) {
      write_gaps(load_unordered(others.values + i), gaps + kTile + i);
    }
    high = reduce_max(highs);
    const auto weigh = [=](Floats gap) { return Weighed{quick_exp2(gap, scale), gap}; };
    return high <= peak_ ? sum_weights(gaps, kTile + others.length, weigh, values) : Sums{};
  }

  // A tile's mass, and the part of it above a bar. Without a softcap, a logit may be somewhat
  // higher than the peak.
  template <typename T>
  SplitMass split(const T* values, int length, Range range, float bar) const {
    const auto sum = [&](auto weight, double unit) {
      // With gaps of 1 above the bar and 0 elsewhere, the moment is the mass above it.
      const Sums sums = sum_weights(values, length, [=](Floats x) {
        return Weighed{weight(x), zero_unless(x > bar, splat(1))};
      });
      return SplitMass{sums.mass * unit, sums.moment * unit};
    };
    if (is_near_zero(range) && is_near_zero({peak_, peak_})) {
      return sum([scale = splat(scale_)](Floats x) { return quick_exp2(x, scale); },
                 weight_of_zero_);
    }
    return with_function(
        [&](auto weigh) { return sum([=](Floats x) { return weigh(x).weight; }, 1); });
  }

  // Sums a tile in the cheapest way that its range allows.
  template <typename T>
  Sums sum(const T* values, int length, Range range) const {
    const float lowest = lowest_;
    const bool is_cut = range.low < lowest;
    // A cutoff in the top third of the range leaves so few that it pays to pick them out first.
    if (is_cut && 3 * (range.high - lowest) < range.high - range.low) {
      return sum(Picked(values, length, lowest, kInfinity));
    }
    if (!is_moderate(range)) {
      return with_function([&](auto weigh) { return sum_weights(values, length, weigh); });
    }
    if (!is_capped()) {
      return sum_from_zero(values, length, is_cut, lowest, 1);
    }
    // A loop of its own: behind the exponential, the division's latency would stall the pipeline.
    alignas(64) float levels[kTile];
    const NearTanh tanh = folded_tanh_;
    const auto write_levels = [&](auto level_of) {
      for (int i = 0; i < length; i += 2 * kLanes) {
        prefetch_next_tile(values + i);
        const Pair x = load_unordered(values + i);
        store(levels + i, level_of(x.first));
        store(levels + i + kLanes, level_of(x.second));
      }
    };
    if (is_cut) {
      write_levels([&](Floats x) { return x >= lowest ? tanh(x) : splat(-FLT_MAX); });
    } else {
      write_levels(tanh);
    }
    return sum_from_zero(levels, length, is_cut, -kWidestGap, softcap_);
  }

 private:
  // Even at an infinite temperature, so that the moment cannot overflow.
  static constexpr float kWidestGap = 1e30f;

  bool can_fold_cap() const { return softcap_ > 1e-3f && softcap_ < 1e6f; }

  // Whether a tile can do without subtracting the peak, as most can: its scores are near enough to
  // zero for the exponential to take them, and for the moment to keep its precision.
  bool is_moderate(Range range) const {
    if (range.high >= peak_ || max(-range.low, peak_) > kWidestGap) {
      return false;
    }
    if (is_capped()) {
      if (!can_fold_cap() || max(-range.low, range.high) * inverse_cap_ > kNearTanhLimit) {
        return false;
      }
      Floats ends = splat(range.low);
      ends[1] = range.high;
      ends = folded_tanh_(ends) * softcap_;
      range = {ends[0], ends[1]};
    }
    return is_near_zero(range);
  }

  bool is_near_zero(Range levels) const {
    constexpr float kHighestPower = 44;
    return levels.low * scale_ >= -kMaxPower &&
           __builtin_fabsf(levels.high * scale_) <= kHighestPower;
  }

  // Weighs against a level of zero, then moves the sums to the peak. The levels are in `unit`s.
  template <typename T>
  Sums sum_from_zero(const T* levels, int length, bool is_cut, float lowest, double unit) const {
    const Floats scale = splat(scale_ * unit);
    const auto weigh_all = [=](Floats level) { return Weighed{quick_exp2(level, scale), level}; };
    const auto weigh_kept = [=](Floats level) {
      return Weighed{zero_unless(level >= lowest, quick_exp2(level, scale)), level};
    };
    const Sums sums =
        is_cut ? sum_weights(levels, length, weigh_kept) : sum_weights(levels, length, weigh_all);
    return {sums.mass * weight_of_zero_,
            (sums.moment * unit - sums.mass * peak_level_) * weight_of_zero_};
  }

  float softcap_, inverse_cap_, cutoff_;
  float scale_;  // powers of two per level
  float widest_gap_;
  NearTanh folded_tanh_;
  float peak_ = -kInfinity, peak_level_ = 0, lowest_ = kInfinity;
  double weight_of_zero_ = 0;  // in units of the peak's
};

}  // namespace mlx_commit::MLX_COMMIT_ISA
