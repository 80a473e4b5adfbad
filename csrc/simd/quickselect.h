// Order statistics of a list of logits, by count or by weight, without sorting it.
#pragma once

#include "softmax.h"

namespace mlx_commit::MLX_COMMIT_ISA {

// Logits, followed by -inf to the end of the last vector.
struct List {
  float* values;
  int64_t size;

  List(float* begin, float* end) : values(begin), size(end - begin) {
    store(end, splat(-kInfinity));
  }

  // `destination` may be the list's own memory.
  template <typename Predicate>
  List filter(Predicate keeps, float* destination) const {
    float* end = destination;
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats x = load_floats(values + i);
      end = append_if(keeps(x), x, end);
    }
    return {destination, end};
  }
};

// A measure says how much each logit counts: one, or its weight.
inline constexpr auto kByCount = [](Floats) { return splat(1); };

struct Partition {
  double above = 0, equal = 0;
};

template <typename Measure>
Partition measure_around(const List& list, float pivot, Measure measure) {
  constexpr int kValuesPerSum = kTermsPerSum * kLanes;
  Partition totals;
  for (int64_t start = 0; start < list.size; start += kValuesPerSum) {
    Floats above = {}, equal = {};
    for (int64_t i = start; i < min(start + kValuesPerSum, list.size); i += kLanes) {
      const Floats x = load_floats(list.values + i);
      const Floats amount = measure(x);
      above += zero_unless(x > pivot, amount);
      equal += zero_unless(x == pivot, amount);
    }
    totals.above += reduce_sum(above);
    totals.equal += reduce_sum(equal);
  }
  return totals;
}

template <typename Measure>
double measure_all(const List& list, Measure measure) {
  return measure_around(list, -kInfinity, measure).above;
}

// The highest logit at or above which the measure adds up to `target`, or else the lowest. The list
// is not empty, and all of it is above -inf. `work` has room for a copy.
template <typename Measure>
float highest_reaching(List list, double target, Measure measure, float* work) {
  for (uint64_t state = 1;;) {
    // The median of three at scattered places, so that no ordinary ordering is a bad case.
    float picks[3];
    for (float& pick : picks) {
      state = state * 6364136223846793005 + 1442695040888963407;
      pick = list.values[(state >> 32) * list.size >> 32];
    }
    const float pivot = max(min(picks[0], picks[1]), min(max(picks[0], picks[1]), picks[2]));

    const Partition totals = measure_around(list, pivot, measure);
    if (totals.above >= target) {
      list = list.filter([=](Floats x) { return x > pivot; }, work);
    } else if (totals.above + totals.equal < target) {
      target -= totals.above + totals.equal;
      list = list.filter([=](Floats x) { return (x < pivot) & (x > -kInfinity); }, work);
    } else {
      return pivot;
    }
    if (list.size == 0) {
      return pivot;
    }
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
