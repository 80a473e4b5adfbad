// One threadgroup to a position. A radix selection finds the last logit to be listed. The tokens
// above it and the first of those that equal it are collected, and each then counts its rank.

#include "../running.h"
#include "open_radix.h"
#include "open_softmax.h"

MC_SHARED mc::Counter above_count;
MC_SHARED mc::Counter tie_count;
MC_SHARED int above_ids[mc::kMostTopTokens];
MC_SHARED float above_logits[mc::kMostTopTokens];
MC_SHARED int tie_ids[mc::kMostTopTokens * (mc::kLargestGroup / mc::kLanes)];
const int count = settings.count;

if (at.index == 0) {
  mc::counter_clear(&above_count);
  mc::counter_clear(&tie_count);
}
mc::group_barrier();
float last = mc::infinity();
if (softmax.usable) {
  last = mc::kth_highest(group, histogram, row, tiles, softmax, count);
}

// A simdgroup takes its tiles in order, so only the first `count` of its ties can be listed.
float earlier_ties = 0;
MC_NO_UNROLL
for (int tile = at.index / mc::kLanes; softmax.usable && tile < tiles.count;
     tile += at.group_size / mc::kLanes) {
  const float tile_peak = tiles.summaries[tile].peak;
  if (tile_peak < last || (tile_peak == last && earlier_ties >= float(count))) {
    continue;
  }
  float x[mc::kPerLane];
  mc::load_logits(row, tile * mc::kTile, at.lane, x);
  uint32_t ties = 0;
  MC_UNROLL
  for (int i = 0; i < mc::kPerLane; ++i) {
    if (x[i] > last) {
      const uint32_t slot = mc::at_most(mc::counter_add(&above_count, 1u), uint32_t(count - 1));
      above_ids[slot] = mc::token_at(tile * mc::kTile, at.lane, i);
      above_logits[slot] = x[i];
    }
    ties |= x[i] == last ? 1u << i : 0u;
    x[i] = x[i] == last ? 1.0f : 0.0f;
  }
  mc::to_running_sums(at.lane, x);
  MC_UNROLL
  for (int i = 0; i < mc::kPerLane; ++i) {
    if (ties >> i & 1 && earlier_ties + x[i] <= float(count)) {
      tie_ids[mc::counter_add(&tie_count, 1u)] = mc::token_at(tile * mc::kTile, at.lane, i);
    }
  }
  earlier_ties += mc::lanes_max(x[mc::kPerLane - 1]);
}
mc::group_barrier();

const int above = mc::at_most(int(mc::counter_read(&above_count)), count);
const int listed = above + int(mc::counter_read(&tie_count));
for (int own = at.index; own < mc::at_least(listed, count); own += at.group_size) {
  int id = softmax.usable ? -1 : 0;
  float logit = softmax.usable ? -mc::infinity() : mc::reported_peak(softmax);
  int rank = own;
  if (own < above) {
    id = above_ids[own];
    logit = above_logits[own];
    rank = 0;
    for (int i = 0; i < above; ++i) {
      rank += above_logits[i] > logit || (above_logits[i] == logit && above_ids[i] < id) ? 1 : 0;
    }
  } else if (own < listed) {
    id = tie_ids[own - above];
    logit = last;
    rank = above;
    for (int i = 0; i < listed - above; ++i) {
      rank += tie_ids[i] < id ? 1 : 0;
    }
  }
  if (rank < count) {
    ids[rank] = id;
    logprobs[rank] = mc::logprob_of(softmax, logit);
    leading_logits[rank] = logit;
  }
}
