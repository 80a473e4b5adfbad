// Sums along a tile in the order of its tokens, which pass from lane to lane in each sweep.

#include "logits.h"

// The sum of the lanes before this one. It adds in one order, on every GPU.
MC_FUNCTION float sum_of_earlier_lanes(float value, int lane) {
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const float earlier = from_earlier_lane(value, distance);
    value += lane >= distance ? earlier : 0.0f;
  }
  const float earlier = from_earlier_lane(value, 1);
  return lane > 0 ? earlier : 0.0f;
}

// Replaces each value, none of them negative, with the sum of all up to and including it.
MC_FUNCTION void to_running_sums(int lane, MC_IN_THREAD float* x) {
  float earlier_sweeps = 0;
  MC_UNROLL
  for (int first = 0; first < kPerLane; first += kChunk) {
    MC_UNROLL
    for (int i = first + 1; i < first + kChunk; ++i) {
      x[i] += x[i - 1];
    }
    const float before = earlier_sweeps + sum_of_earlier_lanes(x[first + kChunk - 1], lane);
    MC_UNROLL
    for (int i = first; i < first + kChunk; ++i) {
      x[i] += before;
    }
    earlier_sweeps = lanes_max(x[first + kChunk - 1]);
  }
}

// Of the tokens whose bit is set, the first whose running sum is past `mass`. If rounding leaves
// none, the last of them.
MC_FUNCTION int first_token_past(const MC_IN_THREAD float* sums, uint bits, float mass, int start,
                                 int lane) {
  int first = kLargestInt;
  MC_UNROLL
  for (int i = kPerLane - 1; i >= 0; --i) {
    first = bits >> i & 1 && sums[i] > mass ? token_at(start, lane, i) : first;
  }
  const int last = bits ? token_at(start, lane, 31 - leading_zeros(bits)) : -1;
  return at_most(lanes_min(first), lanes_max(last));
}

// How many points lie below `mass`, where the first is at half a spacing.
MC_FUNCTION int points_below(float mass, float spacing, int points) {
  return within(rounded_up(mass / spacing - 0.5f), 0, points);
}
