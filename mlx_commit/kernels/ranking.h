// The order in which acceptance rules consider positions.

#include "group.h"

// Both are below the key of any number.
enum { kNoCandidate = -kLargestInt, kNanScore = kNoCandidate + 1 };

// Higher is better. Among equal keys, the lower position is.
MC_FUNCTION int rank_key(float score, bool is_candidate, bool ascending) {
  if (!is_candidate) {
    return kNoCandidate;
  }
  return is_nan(score) ? int(kNanScore) : order_key(ascending ? -score : score, 0);
}

// Whether the rule's numbers, which may be a row's own, are in range.
MC_FUNCTION bool is_valid(Acceptance settings, float highest_threshold) {
  return settings.threshold >= 0 && settings.threshold <= highest_threshold && settings.factor >= 0;
}

// How many ranks are accepted. Every thread walks them in order, so that sums round one way.
MC_FUNCTION int accepted_ranks(Acceptance settings, const MC_IN_GROUP int* keys,
                               const MC_IN_GROUP ushort* order, int canvas) {
  if (!is_valid(settings, settings.ranking == kEntropyBound ? infinity() : 1.0f) ||
      (settings.ranking == kTopK && settings.count <= 0)) {
    return 0;
  }
  float sum = 0;
  float product = 1;
  for (int rank = 0; rank < canvas; ++rank) {
    const int key = keys[order[rank]];
    if (key <= kNanScore) {
      return rank == 0 && key == kNanScore ? 1 : rank;
    }
    const float score = from_order_key(settings.ascending ? -key : key, 0);
    bool passes = rank < settings.count;
    if (settings.ranking == kEntropyBound) {
      passes = sum <= settings.threshold;
      sum += score;
    } else if (settings.ranking == kFactor) {
      passes = score >= at_least(1 - settings.factor / float(rank + 2), settings.threshold);
    } else if (settings.ranking == kProduct) {
      product *= score;
      passes = product >= settings.threshold;
    }
    if (!passes && rank > 0) {
      return rank;
    }
  }
  return canvas;
}
