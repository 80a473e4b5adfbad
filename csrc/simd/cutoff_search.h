// The exact cutoff of top_k and top_p, without sorting.
//
// Often the highest logits of the tiles put a floor under the cutoff, and only the tiles that reach
// it are read again. Otherwise a thinned sample says roughly where the cutoff is, one pass collects
// the logits near there, and the exact cutoff is selected among those. If it proves to lie
// elsewhere, the band is widened and the pass repeated, so the sample decides only the speed.
// Flat logits have no head that a sample could miss, so their band is placed before the first pass.
#pragma once

#include "quickselect.h"

namespace mlx_commit::MLX_COMMIT_ISA {

class CutoffSearch {
 public:
  // `scratch` has room for two padded copies of the logits, and for the tiles' highest. Only what
  // is collected gets touched.
  CutoffSearch(Softmax& softmax, float* scratch)
      : softmax_(softmax),
        collected_(scratch),
        work_(collected_ + softmax.logits.vocab() + kScratchSlack),
        highs_(work_ + softmax.logits.vocab() + kScratchSlack),
        // Odd, so that it does not fall in step with a vocabulary laid out in blocks.
        thinning_(max<int64_t>(softmax.logits.vocab() / kMaxSample + 1, kMinThinning) | 1) {}

  // The cutoff of top_k, and then of top_p among the tokens that are left.
  float top_k(int k, float top_p) {
    softmax_.scan<false>(highs_);
    if (!softmax_.is_usable()) {
      return -kInfinity;
    }
    List list = at_least(k);
    const float cutoff = highest_reaching(list, k, kByCount, work_);
    if (top_p == 1) {
      return cutoff;
    }
    list = list.filter([=](Floats x) { return x >= cutoff; }, list.values);
    return by_weight([&](auto weight) {
      return highest_reaching(list, top_p * measure_all(list, weight), weight, work_);
    });
  }

  float top_p(float share) {
    if (const float cutoff = looks_flat() ? top_p_at_once(share) : kNan; !is_nan(cutoff)) {
      return cutoff;
    }
    softmax_.scan(highs_);
    if (!softmax_.is_usable()) {
      return -kInfinity;
    }
    const double target = share * softmax_.mass;
    return by_weight([&](auto weight) {
      const List highs = tile_highs();
      if (measure_all(highs, weight) < target) {
        return search_by_sample(target, weight);
      }
      const List head = collect(highest_reaching(highs, target, weight, work_));
      return highest_reaching(head, target, weight, work_);
    });
  }

 private:
  static constexpr int kMaxSample = 2048;
  static constexpr int kMinThinning = 15;
  static constexpr int kNeighbours = 8;  // that are sampled together, since they share a cache line
  static constexpr double kWidening = 6;
  // Flat logits span at most this much in their first tile, and exceed the sample by at most this.
  static constexpr double kWidestFlatNats = 10, kMostUnseenNats = 4;

  struct Guess {
    double rank = 0, slack = 4;  // in the sample
  };

  struct Band {
    List list;
    double mass, mass_above;
  };

  template <typename Body>
  float by_weight(Body body) const {
    return softmax_.weigher.with_function(
        [&](auto weigh) { return body([=](Floats x) { return weigh(x).weight; }); });
  }

  // The highest logits: k or more of them, or else all.
  List at_least(int k) {
    if (const List highs = tile_highs(); highs.size >= k) {
      return collect(highest_reaching(highs, k, kByCount, work_));
    }
    const List sample = take_sample();
    const double rank = static_cast<double>(k) / thinning_;
    for (double slack = 3 * __builtin_sqrt(rank) + 3;; slack *= kWidening) {
      const float floor = at_rank(sample, rank + slack);
      if (const List list = collect(floor); list.size >= k || floor == -FLT_MAX) {
        return list;
      }
    }
  }

  // Where the cutoff lies in the sample, if this much of the sample's mass is below it.
  template <typename Weight>
  Guess guess_rank(const List& sample, double tail, Weight weight) const {
    if (!sample.size) {
      return {};
    }
    const float cutoff =
        highest_reaching(sample, measure_all(sample, weight) - tail, weight, work_);
    // The tail counts as this many tokens of the cutoff's weight, and varies by the root of it.
    const double tokens = tail / max(weight(splat(cutoff))[0], FLT_MIN);
    return {measure_around(sample, cutoff, kByCount).above + 1,
            Guess().slack + 1.5 * __builtin_sqrt(min<double>(tokens, sample.size))};
  }

  template <typename Weight>
  float search_by_sample(double target, Weight weight) {
    // The head is too few tokens for a sample to see, so place the cutoff by the tail's mass.
    const List sample = take_sample();
    auto [rank, slack] = guess_rank(sample, (softmax_.mass - target) / thinning_, weight);
    for (;; slack *= kWidening) {
      const float floor = at_rank(sample, rank + slack);
      const Band band =
          collect_band(floor, at_rank(sample, rank - slack), 2 * rank > sample.size, weight);
      const double missing = target - band.mass_above;
      if (missing > 0 && (floor == -FLT_MAX || band.mass >= missing)) {
        return band.list.size ? highest_reaching(band.list, missing, weight, work_) : floor;
      }
    }
  }

  bool looks_flat() const {
    const Range range = softmax_.logits.visit(
        0, [](const auto* values, int length) { return range_of(values, length); });
    return thinning_ > kMinThinning && !softmax_.weigher.is_capped() &&
           (range.high - range.low) * softmax_.weigher.nats_per_level() < kWidestFlatNats;
  }

  // Finds the total and collects the band in one pass. If the sample has misled it, it gives NaN
  // and leaves the softmax as it was.
  float top_p_at_once(float share) {
    const List sample = take_sample();
    const float sampled_peak = at_rank(sample, 1);
    if (__builtin_fabsf(sampled_peak) >= FLT_MAX) {
      return kNan;
    }
    Weigher weigher = softmax_.weigher;
    weigher.set_peak(sampled_peak);
    const double highest = sampled_peak + kMostUnseenNats / weigher.nats_per_level();

    return weigher.with_function([&](auto weigh) {
      const auto weight = [=](Floats x) { return weigh(x).weight; };
      const Guess guess = guess_rank(sample, (1 - share) * measure_all(sample, weight), weight);
      const double slack = 1.5 * guess.slack;  // since the total is a guess too
      const float floor = at_rank(sample, guess.rank + slack);
      const float ceiling = min(at_rank(sample, guess.rank - slack), sampled_peak);

      float *end = collected_, peak = sampled_peak;
      double missing = 0;
      const auto add = [&](const auto* values, int length) {
        const Range range = range_of(values, length);
        if (is_nan(range.low) || !(range.high <= highest)) {
          return false;
        }
        peak = max(peak, range.high);
        end = append_between(values, length, floor, ceiling, end);
        const SplitMass mass = weigher.split(values, length, range, ceiling);
        missing += share * mass.all - mass.above;
        return true;
      };
      for (int tile = 0; tile < softmax_.logits.tiles(); ++tile) {
        if (!softmax_.logits.visit(tile, add)) {
          return kNan;
        }
      }
      // A search that ends on the floor may have run out of logits.
      const float cutoff =
          missing > 0 ? highest_reaching({collected_, end}, missing, weight, work_) : floor;
      if (cutoff == floor) {
        return kNan;
      }
      softmax_.weigher.set_peak(softmax_.peak = peak);
      return cutoff;
    });
  }

  // The list lasts until something is collected.
  List tile_highs() const {
    return List(highs_, highs_ + softmax_.logits.tiles())
        .filter([](Floats x) { return x > -kInfinity; }, collected_);
  }

  List take_sample() {
    float* end = softmax_.logits.sample(thinning_ * kNeighbours, kNeighbours, sample_);
    return List(sample_, end).filter([](Floats x) { return x > -kInfinity; }, sample_);
  }

  // Beyond either end of the sample there is no bound.
  float at_rank(const List& sample, double rank) const {
    return rank > sample.size ? -FLT_MAX
           : rank < 1         ? kInfinity
                              : highest_reaching(sample, rank, kByCount, work_);
  }

  template <typename Visitor>
  void visit_tiles_reaching(float floor, Visitor visitor) const {
    for (int tile = 0; tile < softmax_.logits.tiles(); ++tile) {
      if (highs_[tile] >= floor) {
        softmax_.logits.visit(tile, visitor);
      }
    }
  }

  // Lists the logits from the floor up.
  List collect(float floor) const {
    float* end = collected_;
    visit_tiles_reaching(floor, [&](const auto* values, int length) {
      end = append_between(values, length, floor, kInfinity, end);
    });
    return {collected_, end};
  }

  // Lists the logits from floor to ceiling. Only the band and one side of it are weighed: whichever
  // has fewer tokens, since the other's mass follows from the total.
  template <typename Weight>
  Band collect_band(float floor, float ceiling, bool tail_is_shorter, Weight weight) const {
    if (ceiling == kInfinity) {
      const List list = collect(floor);
      return {list, measure_all(list, weight), 0};
    }
    const float low = tail_is_shorter ? -FLT_MAX : floor;
    const float high = tail_is_shorter ? ceiling : kInfinity;
    float* end = collected_;
    double weighed = 0;
    visit_tiles_reaching(low, [&](const auto* values, int length) {
      const Picked picked(values, length, low, high);
      weighed += softmax_.weigher.sum(picked).mass;
      end = append_between(picked.values, picked.length, floor, ceiling, end);
    });
    const List list(collected_, end);
    const double mass = measure_all(list, weight);
    return {list, mass, tail_is_shorter ? softmax_.mass - weighed : weighed - mass};
  }

  Softmax& softmax_;
  float *collected_, *work_, *highs_;
  int64_t thinning_;
  float sample_[kMaxSample + 2 * kLanes];
};

}  // namespace mlx_commit::MLX_COMMIT_ISA
