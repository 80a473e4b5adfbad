// The tokens that may be among a position's k best, gathered by one threadgroup.
//
// A *strand* is what one lane holds of a tile. The k best tokens of a flat position lie in nearly k
// tiles, which may be all, but also in about k strands, and those are far less to read.

#include "group.h"
#include "softmax.h"

enum { kLongestShortlist = 2 * kMostTopTokens };

// Of each tile, or where positions are few, of each strand. They may predate the cutoff of min_p.
struct Peaks {
  const MC_IN_DEVICE float* values;
  int count;
};

struct Shortlist {
  Counter strand_count;
  Counter token_count;
  int strands[kLongestShortlist];
  int ids[kLongestShortlist];
  float logits[kLongestShortlist];
};

// The tokens that reach `lowest`, among which are the k best.
struct Contenders {
  float lowest;
  int listed;  // All of them, or 0 if they must be read from the tiles.
  const MC_IN_GROUP float* logits;
};

// A logit that at least k tokens reach: the kth greatest of the peaks that threads hold.
MC_FUNCTION float reached_by(Group group, Peaks peaks, int k) {
  float own = -infinity();
  for (int i = group.index; i < peaks.count; i += group.size) {
    own = larger_number(own, peaks.values[i]);
  }
  group.scratch->threads[group.index] = own;
  group_barrier();
  int reaching = 0;
  for (int i = 0; i < at_most(group.size, peaks.count); ++i) {
    reaching += group.scratch->threads[i] >= own ? 1 : 0;
  }
  return group_max(group, reaching >= k ? own : -infinity());
}

// It counts those that do not fit, too.
MC_FUNCTION void add_token(MC_IN_GROUP Shortlist* list, int id, float logit) {
  const uint slot = counter_add(&list->token_count, 1u);
  if (slot < kLongestShortlist) {
    list->ids[slot] = id;
    list->logits[slot] = logit;
  }
}

// Lists the tokens that reach `lowest`, and returns how many, or 0 if they do not fit.
template <typename R>
MC_FUNCTION int fill_shortlist(Group group, MC_IN_GROUP Shortlist* list, R row, Peaks peaks,
                               float lowest) {
  if (group.index == 0) {
    counter_clear(&list->strand_count);
    counter_clear(&list->token_count);
  }
  group_barrier();
  // The strands are listed first, so that the lanes of a simdgroup each have one to read.
  for (int strand = group.index; strand < peaks.count; strand += group.size) {
    if (peaks.values[strand] >= lowest) {
      const uint slot = counter_add(&list->strand_count, 1u);
      if (slot < kLongestShortlist) {
        list->strands[slot] = strand;
      }
    }
  }
  group_barrier();
  const int strands = int(counter_read(&list->strand_count));
  MC_NO_UNROLL
  for (int own = group.index; own < strands && strands <= kLongestShortlist; own += group.size) {
    const int start = list->strands[own] / kLanes * kTile;
    const int lane = list->strands[own] % kLanes;
    float x[kPerLane];
    load_logits(row, start, lane, x);
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      if (x[i] >= lowest) {
        add_token(list, token_at(start, lane, i), x[i]);
      }
    }
  }
  group_barrier();
  const int tokens = int(counter_read(&list->token_count));
  group_barrier();
  return tokens <= kLongestShortlist ? tokens : 0;
}

template <typename R>
MC_FUNCTION Contenders contenders_for(Group group, MC_IN_GROUP Shortlist* list, R row, Peaks peaks,
                                      int k) {
  const float lowest = at_least(reached_by(group, peaks, k), -largest_float());
  const bool has_strands = peaks.count > tile_count(row.vocab);
  const int listed = has_strands ? fill_shortlist(group, list, row, peaks, lowest) : 0;
  return Contenders{lowest, listed, list->logits};
}
