// A position's rank is the number of positions that beat it, counted in threadgroup memory.

#include "../ranking.h"

MC_SHARED int rank_keys[mc::kLargestRankedCanvas];
MC_SHARED uint16_t order[mc::kLargestRankedCanvas];
const int canvas = launch.width;

for (int i = at.index; i < canvas; i += at.group_size) {
  rank_keys[i] = mc::rank_key(float(scores[i]), mc::is_set(candidates, i), settings.ascending != 0);
}
mc::group_barrier();

for (int i = at.index; i < canvas; i += at.group_size) {
  const int key = rank_keys[i];
  int rank = 0;
  for (int j = 0; j < canvas; ++j) {
    rank += rank_keys[j] >= (j < i ? key : key + 1) ? 1 : 0;
  }
  order[rank] = uint16_t(i);
}
mc::group_barrier();

const int taken = mc::accepted_ranks(settings, rank_keys, order, canvas);
for (int rank = at.index; rank < canvas; rank += at.group_size) {
  accepted[order[rank]] = rank < taken;
}
