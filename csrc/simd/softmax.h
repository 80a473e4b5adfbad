// The softmax of one position.
#pragma once

#include "weigher.h"

namespace mlx_commit::MLX_COMMIT_ISA {

// Reads a position's logits once, a tile at a time, rescaling its sums whenever the peak rises.
class Softmax {
 public:
  const Logits logits;
  const float temperature;  // as given, so possibly 0
  Weigher weigher;
  float peak = -kInfinity;
  int peak_tile = 0;
  float peak_of_other_tiles = -kInfinity;
  double mass = 0;    // of the weights, where the peak's is kExpUnit
  double moment = 0;  // of weight * gap, in nats

  // A cutoff of NaN makes the position unusable, as a negative temperature does.
  Softmax(const Logits& logits, float temperature, float softcap, float cutoff)
      : logits(logits),
        temperature(is_nan(cutoff) ? kNan : temperature),
        weigher(logits.first_cap() ? 0 : softcap, temperature > 0 ? temperature : 1, cutoff) {}

  template <typename Call>
  static Softmax of(const Call& call, int64_t position) {
    const auto settings = call.settings(position);
    const Logits logits(call.logits.tensor, position, {call, position}, settings.softcap);
    float cutoff = -kInfinity;
    // The kernel that finds cutoffs has none, and applies min_p last.
    if constexpr (requires { call.cutoff; }) {
      call.cutoff.apply_to(cutoff, position);
      if (!(settings.min_p >= 0 && settings.min_p <= 1)) {
        cutoff = kNan;
      } else if (settings.min_p > 0) {
        Softmax whole(logits, settings.temperature, settings.softcap, cutoff);
        whole.scan<false>();
        cutoff = max(whole.min_p_cutoff(settings.min_p), cutoff);
      }
    }
    return {logits, settings.temperature, settings.softcap, cutoff};
  }

  // The lowest logit whose probability is at least min_p times the best one's.
  float min_p_cutoff(float min_p) const {
    const double cap = weigher.softcap();
    if (min_p == 0 || !is_usable()) {
      return -kInfinity;
    }
    const double drop = (temperature > 0 ? temperature : 1) * __builtin_log(min_p);
    const double cutoff =
        cap ? cap * __builtin_atanh(max(__builtin_tanh(peak / cap) + drop / cap, -1.0))
            : peak + drop;
    return min_p == 1 ? peak : min<float>(cutoff, peak);
  }

  bool is_usable() const { return temperature >= 0 && has_finite_peak(); }

  // Takes the peak that an earlier scan of the same logits found.
  void resume(float known_peak, int tile) {
    weigher.set_peak(peak = known_peak);
    peak_tile = tile;
    peak_of_other_tiles = peak;  // at most
  }

  // Calls on_tile(tile, its mass) once that is part of `mass`. Without sums it finds only the peak.
  // `highs`, if given, gets each tile's highest logit.
  template <bool kSums = true, typename OnTile>
  void scan(OnTile on_tile, float* highs = nullptr) {
    // The sums hide a prefetch better, so the first look has one only where tiles are being
    // skipped.
    bool was_summed = kSums;
    for (int tile = 0; tile < logits.tiles() && !is_nan(peak); ++tile) {
      // Adds the tile, once its range is known.
      const auto add = [&](Range range, auto sum) {
        observe(tile, range);
        if (highs) {
          highs[tile] = range.high;
        }
        was_summed = kSums && range.high >= weigher.lowest() && has_finite_peak();
        if (was_summed) {
          const Sums sums = sum();
          mass += sums.mass;
          moment += sums.moment * weigher.nats_per_level();
          on_tile(tile, sums.mass);
        }
      };
      if (EditedSums edited; kSums && sum_edited(tile, edited)) {
        add({-kInfinity, edited.high}, [&] { return edited.sums; });
        continue;
      }
      logits.visit(tile, [&](const auto* values, int length) {
        const Range range = range_of(values, length, !was_summed);
        add(range, [&] { return weigher.sum(values, length, range); });
      });
    }
  }

  template <bool kSums = true>
  void scan(float* highs = nullptr) {
    scan<kSums>([](int, double) {}, highs);
  }

  // Writes a tile's weights, and returns their number, which is a multiple of kBlock.
  int weigh(int tile, float* weights) const {
    return logits.visit(tile, [&](const auto* values, int length) {
      weigher.with_function([&](auto weigh) {
        for (int i = 0; i < length; i += kLanes) {
          store(weights + i, weigh(load_floats(values + i)).weight);
        }
      });
      return length;
    });
  }

 private:
  bool has_finite_peak() const {
    return peak > -kInfinity && (peak < kInfinity || weigher.is_capped());
  }

  struct EditedSums {
    Sums sums;
    float high;
  };

  // A grammar edits every tile, so this spares them their copy. It gives up on one that raises the
  // peak, as few do.
  bool sum_edited(int tile, EditedSums& found) const {
    const auto sum = [&](const auto* values, const uint32_t* untouched, const Picked& adjusted) {
      found.sums = weigher.sum_masked(values, untouched, adjusted, found.high);
      return found.high <= peak && !is_nan(found.sums.moment);
    };
    return has_finite_peak() && weigher.can_sum_masked() && logits.visit_parts(tile, sum);
  }

  void observe(int tile, Range range) {
    if (is_nan(range.low) || is_nan(range.high)) {
      peak = kNan;
      peak_tile = tile;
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

// Scans a softmax, and keeps each tile's mass and highest logit in a byte of scratch per token.
struct TileSummaries {
  float *masses, *highs;

  TileSummaries(Softmax& softmax, void* scratch)
      : masses(static_cast<float*>(scratch)), highs(masses + softmax.logits.tiles()) {
    const int tiles = softmax.logits.tiles();
    float* levels = highs + tiles;
    __builtin_memset(masses, 0, tiles * sizeof(float));
    softmax.scan(
        [&](int tile, double mass) {
          masses[tile] = mass;
          levels[tile] = softmax.weigher.peak_level();
        },
        highs);
    // A tile before the peak's was weighed against a lower one.
    const Weigher& weigher = softmax.weigher;
    double level = kNan, factor = 0;
    for (int tile = 0; tile < softmax.peak_tile && softmax.is_usable(); ++tile) {
      if (masses[tile] > 0 && levels[tile] != level) {
        level = levels[tile];
        factor = __builtin_exp(min(level - weigher.peak_level(), 0.0) * weigher.nats_per_level());
      }
      masses[tile] *= factor;
    }
  }
};

}  // namespace mlx_commit::MLX_COMMIT_ISA
