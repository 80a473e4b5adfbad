// The softmax of one position: weights relative to the best logit, and their sums.
#pragma once

#include "elementary.h"
#include "logits.h"

namespace mlx_commit::MLX_COMMIT_ISA {

// A logit's level is the logit itself, or with a softcap its tanh. A token's gap is its level less
// the peak's, and its weight is exp(gap * nats_per_level).
struct Weighed {
  Floats weight, gap;
};

class Weigher {
 public:
  Weigher(float softcap, float temperature, float cutoff)
      : inverse_cap_(softcap ? 1 / softcap : 0), cutoff_(max(cutoff, -FLT_MAX)) {
    const double per_level = (softcap ? softcap * kTanhUnit : 1.0) / temperature;
    scale_ = min<double>(per_level / kLn2, FLT_MAX);
    widest_gap_ = min<double>(kMaxPower / static_cast<double>(scale_), FLT_MAX);
  }

  bool is_capped() const { return inverse_cap_ > 0; }
  double nats_per_level() const { return scale_ * kLn2; }
  float cutoff() const { return cutoff_; }
  float peak_level() const { return peak_level_; }
  // Logits below this have weight 0.
  float lowest() const { return lowest_; }

  void set_peak(float peak) {
    peak_level_ = is_capped() ? any_tanh(splat(peak * inverse_cap_))[0] : peak;
    lowest_ = cutoff_;
    if (!is_capped()) {
      const float bound = peak - widest_gap_;
      // Rounding must not let in a gap that the exponential cannot take.
      const bool too_low = static_cast<double>(peak) - bound > widest_gap_;
      lowest_ = max(too_low ? __builtin_nextafterf(bound, peak) : bound, cutoff_);
    }
  }

  // Calls body(weigh) with the cheapest function from logits to Weighed that serves the range.
  template <typename Body>
  ALWAYS_INLINE auto for_range(Range range, Body body) const {
    const Floats scale = splat(scale_), peak = splat(peak_level_), lowest = splat(lowest_);
    const Floats inverse_cap = splat(inverse_cap_), lowest_gap = splat(-widest_gap_);
    const bool keeps_all = range.low >= lowest_;
    if (!is_capped() && keeps_all) {
      return body([=](Floats x) { return Weighed{quick_exp2(x - peak, scale), x - peak}; });
    }
    if (!is_capped()) {
      return body([=](Floats x) {
        const Ints kept = x >= lowest;
        const Floats gap = zero_unless(kept, x - peak);
        return Weighed{zero_unless(kept, quick_exp2(gap, scale)), gap};
      });
    }
    if (keeps_all && is_near(range)) {
      return body([=](Floats x) {
        const Floats gap = near_tanh(x * inverse_cap) - peak;
        return Weighed{quick_exp2(gap, scale), gap};
      });
    }
    return body([=](Floats x) {
      const Ints passes = x >= lowest;
      const Floats gap = min(any_tanh(zero_unless(passes, x) * inverse_cap) - peak, Floats{});
      const Ints kept = passes & (gap >= lowest_gap);
      return Weighed{zero_unless(kept, quick_exp2(gap, scale)), gap};
    });
  }

  template <typename Body>
  ALWAYS_INLINE auto for_any_range(Body body) const {
    return for_range({-kInfinity, kInfinity}, body);
  }

  float weight(float logit) const {
    return for_any_range([&](auto weigh) { return weigh(splat(logit)).weight[0]; });
  }

 private:
  // Whether near_tanh serves the whole range, with no gap too wide for the exponential. The limit
  // on the scale keeps tanh's rounding from lifting another token visibly above the peak.
  bool is_near(Range range) const {
    constexpr float kMaxScale = 1024;
    if (max(-range.low, range.high) * inverse_cap_ > kNearTanhLimit || scale_ > kMaxScale) {
      return false;
    }
    return peak_level_ + 1 / kTanhUnit <= widest_gap_ ||
           peak_level_ - near_tanh(splat(range.low * inverse_cap_))[0] <= widest_gap_;
  }

  float inverse_cap_, cutoff_;
  float scale_;  // powers of two per level
  float widest_gap_;
  float peak_level_ = 0, lowest_ = kInfinity;
};

struct Sums {
  float mass;    // of the weights
  float moment;  // of weight * gap
};

template <typename T, typename Weigh>
ALWAYS_INLINE Sums sum_tile(const T* values, int length, Weigh weigh) {
  constexpr int kStep = 4 * kLanes;
  Floats mass = {}, moment = {};
  for (int i = 0; i < length; i += kStep) {
    // Fetch the next tile while the arithmetic of this one hides the wait.
    for (unsigned line = 0; line < kStep * sizeof(T); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(values + i) +
                                                       kTile * sizeof(T) + line));
    }
    const Pair low = load_unordered(values + i), high = load_unordered(values + i + 2 * kLanes);
    const Weighed a = weigh(low.first), b = weigh(low.second), c = weigh(high.first),
                  d = weigh(high.second);
    mass += (a.weight + b.weight) + (c.weight + d.weight);
    moment += fma(a.weight, a.gap, fma(b.weight, b.gap, fma(c.weight, c.gap, d.weight * d.gap)));
  }
  return {reduce_sum(mass), reduce_sum(moment)};
}

// Reads a position's logits once, a tile at a time, rescaling its sums whenever the peak rises.
class Softmax {
 public:
  const Logits logits;
  const float temperature;  // as given, so possibly 0
  Weigher weigher;
  float peak = -kInfinity;
  int peak_tile = 0;
  float peak_of_other_tiles = -kInfinity;
  double mass = 0;
  double moment = 0;  // of weight * log(weight)

  Softmax(const Task& task, int64_t position, float cutoff = -kInfinity)
      : logits(task, position),
        temperature(
            element<float>(task.inputs[1], Run(task.inputs[1], task.inputs[0], position).row)),
        weigher(settings_of<Scoring>(task).softcap, temperature > 0 ? temperature : 1, cutoff) {}

  // For the kernels whose fourth input is an optional cutoff.
  static Softmax filtered(const Task& task, int64_t position) {
    const Tensor& cutoffs = task.inputs[3];
    return {task, position, cutoffs.data ? element<float>(cutoffs, position) : -kInfinity};
  }

  bool is_usable() const { return temperature >= 0 && has_finite_peak(); }

  // Calls on_tile(tile, its mass) once that is part of `mass`. Without sums it finds only the peak.
  template <bool kSums = true, typename OnTile>
  void scan(OnTile on_tile) {
    for (int tile = 0; tile < logits.tiles() && !is_nan(peak); ++tile) {
      logits.visit(tile, [&](const auto* values, int length) {
        const Range range = range_of(values, length);
        observe(tile, range);
        if (kSums && range.high >= weigher.lowest() && has_finite_peak()) {
          const Sums sums =
              weigher.for_range(range, [&](auto weigh) { return sum_tile(values, length, weigh); });
          mass += sums.mass;
          moment += sums.moment * weigher.nats_per_level();
          on_tile(tile, sums.mass);
        }
      });
    }
  }

  template <bool kSums = true>
  void scan() {
    scan<kSums>([](int, float) {});
  }

 private:
  bool has_finite_peak() const {
    return peak > -kInfinity && (peak < kInfinity || weigher.is_capped());
  }

  void observe(int tile, Range range) {
    if (is_nan(range.low) || is_nan(range.high)) {
      peak = kNan;
      return;
    }
    peak_of_other_tiles = max(peak_of_other_tiles, min(range.high, peak));
    if (range.high <= peak || range.high < weigher.cutoff()) {
      return;
    }
    const double old_level = weigher.peak_level();
    peak = range.high;
    peak_tile = tile;
    weigher.set_peak(peak);
    if (mass > 0 && has_finite_peak()) {
      const double shift = min(old_level - weigher.peak_level(), 0.0) * weigher.nats_per_level();
      const double factor = shift < -kMaxPower * kLn2 ? 0 : __builtin_exp(shift);
      moment = factor * (moment + shift * mass);
      mass *= factor;
    }
  }
};

}  // namespace mlx_commit::MLX_COMMIT_ISA
