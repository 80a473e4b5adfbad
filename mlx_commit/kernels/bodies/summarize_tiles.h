// The one full read of the logits. A simdgroup holds a tile in registers, finds its peak, and then
// spends one exp2 on each logit. There is no threadgroup memory and no barrier.

#include "open_logits.h"

const int tile = at.x / mc::kLanes;
const int tile_count = mc::tile_count(row.vocab);
if (tile >= tile_count) {
  return;
}

float x[mc::kPerLane];
mc::load_logits<mc::kPerLane>(row, tile* mc::kTile, at.lane, x);
float peak = -mc::infinity();
MC_UNROLL
for (int i = 0; i < mc::kPerLane; ++i) {
  peak = mc::larger_number(peak, x[i]);
}
peak = mc::lanes_max(peak);

mc::to_gaps<mc::kPerLane>(mc::curve_from(peak, mc::scoring_temperature(row_temperature),
                                         settings.softcap),
                          x);
float mass = 0;
float moment = 0;
MC_UNROLL
for (int i = 0; i < mc::kPerLane; ++i) {
  const float weight = mc::fast_exp2(x[i]);
  mass += weight;
  moment = mc::multiply_add(weight, x[i], moment);
}
const mc::Summary summary = {peak, mc::lanes_sum(mass), mc::lanes_sum(moment)};
if (at.lane == 0) {
  reinterpret_cast<MC_IN_DEVICE mc::Summary*>(summaries)[mc::Long(at.row) * tile_count + tile] =
      summary;
}
