// The best tokens of a position, by one threadgroup. Each token of a shortlist counts its rank.
// Where the contenders have none, a radix selection finds the last logit to be listed, and the
// tokens above it and the first of those that equal it are collected from the tiles.

#include "radix.h"
#include "running.h"

struct Candidates {
  Shortlist above;
  Counter tie_count;
  int tie_ids[kMostTopTokens * (kLargestGroup / kLanes)];
};

struct Leaderboard {
  MC_IN_DEVICE int* ids;
  MC_IN_DEVICE float* logprobs;
  MC_IN_DEVICE float* logits;
  int count;
  int blank;  // the id that an unusable position lists
};

// A simdgroup takes its tiles in order, so only the first `count` of its ties can be listed.
template <typename R>
MC_FUNCTION void collect(Group group, MC_IN_GROUP Candidates* found, R row, Tiles tiles, float last,
                         int count) {
  if (group.index == 0) {
    counter_clear(&found->above.token_count);
    counter_clear(&found->tie_count);
  }
  group_barrier();
  float earlier_ties = 0;
  MC_NO_UNROLL
  for (int tile = group.index / kLanes; tile < tiles.count; tile += group.size / kLanes) {
    const float tile_peak = tiles.summaries[tile].peak;
    if (tile_peak < last || (tile_peak == last && earlier_ties >= float(count))) {
      continue;
    }
    float x[kPerLane];
    load_logits(row, tile * kTile, group.lane, x);
    uint ties = 0;
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      if (x[i] > last) {
        add_token(&found->above, token_at(tile * kTile, group.lane, i), x[i]);
      }
      ties |= x[i] == last ? 1u << i : 0u;
      x[i] = x[i] == last ? 1.0f : 0.0f;
    }
    to_running_sums(group.lane, x);
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      if (ties >> i & 1 && earlier_ties + x[i] <= float(count)) {
        found->tie_ids[counter_add(&found->tie_count, 1u)] = token_at(tile * kTile, group.lane, i);
      }
    }
    earlier_ties += lanes_max(x[kPerLane - 1]);
  }
  group_barrier();
}

template <typename R>
MC_FUNCTION void list_leaders(Group group, Histogram histogram, MC_IN_GROUP Candidates* found,
                              R row, Tiles tiles, Peaks peaks, Softmax softmax, Leaderboard board) {
  float last = infinity();
  int above = 0;
  int ties = 0;
  if (softmax.usable) {
    const Contenders contenders = contenders_for(group, &found->above, row, peaks, board.count);
    above = contenders.listed;
    if (!contenders.listed) {
      last = kth_highest(group, histogram, row, tiles, contenders, softmax, board.count);
      collect(group, found, row, tiles, last, board.count);
      above = at_most(int(counter_read(&found->above.token_count)), board.count);
      ties = int(counter_read(&found->tie_count));
    }
  }

  const int listed = above + ties;
  for (int own = group.index; own < at_least(listed, board.count); own += group.size) {
    int id = softmax.usable ? -1 : board.blank;
    float logit = softmax.usable ? -infinity() : reported_peak(softmax);
    int rank = own;
    if (own < above) {
      id = found->above.ids[own];
      logit = found->above.logits[own];
      rank = 0;
      for (int i = 0; i < above; ++i) {
        const float other = found->above.logits[i];
        rank += other > logit || (other == logit && found->above.ids[i] < id) ? 1 : 0;
      }
    } else if (own < listed) {
      id = found->tie_ids[own - above];
      logit = last;
      rank = above;
      for (int i = 0; i < ties; ++i) {
        rank += found->tie_ids[i] < id ? 1 : 0;
      }
    }
    if (rank < board.count) {
      board.ids[rank] = id;
      board.logprobs[rank] = logprob_of(softmax, logit);
      board.logits[rank] = logit;
    }
  }
}
