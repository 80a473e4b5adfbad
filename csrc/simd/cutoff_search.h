// The exact cutoff of top_k and top_p, without sorting.
//
// Often the highest logits of the tiles put a floor under the cutoff, and only the tiles that reach
// it are read again. Otherwise a thinned sample says roughly where the cutoff is, one pass collects
// the logits near there, and the exact cutoff is selected among those. If it proves to lie
// elsewhere, the band is widened and the pass repeated, so the sample decides only the speed.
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
  static constexpr double kWidening = 6;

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

  template <typename Weight>
  float search_by_sample(double target, Weight weight) {
    // The head is too few tokens for a sample to see, so place the cutoff by the tail's mass.
    const List sample = take_sample();
    const double sampled_tail = (softmax_.mass - target) / thinning_;
    double rank = 0, slack = 4;
    if (sample.size) {
      const float guess =
          highest_reaching(sample, measure_all(sample, weight) - sampled_tail, weight, work_);
      rank = measure_around(sample, guess, kByCount).above + 1;
      // The tail counts as this many tokens of the guess's weight, and varies by the root of it.
      const double tokens = sampled_tail / max(softmax_.weigher.weight(guess), FLT_MIN);
      slack += 1.5 * __builtin_sqrt(min<double>(tokens, sample.size));
    }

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

  // The list lasts until something is collected.
  List tile_highs() const {
    return List(highs_, highs_ + softmax_.logits.tiles())
        .filter([](Floats x) { return x > -kInfinity; }, collected_);
  }

  List take_sample() {
    float* end = sample_;
    for (int64_t id = thinning_ / 2; id < softmax_.logits.vocab(); id += thinning_) {
      *end++ = softmax_.logits.at(id);
    }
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
