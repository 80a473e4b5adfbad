// One simdgroup to a position. The runner-up is in the peak's tile, or is another tile's peak.

#include "open_softmax.h"

const int best_tile = mc::first_tile_with(tiles, at.lane, softmax.peak);
const int start = best_tile * mc::kTile;
float x[mc::kPerLane];
mc::load_logits(row, start, at.lane, x);
const int best = mc::first_token_with(x, start, at.lane, softmax.peak);

float second = -mc::infinity();
MC_UNROLL
for (int i = 0; i < mc::kPerLane; ++i) {
  second = mc::token_at(start, at.lane, i) == best ? second : mc::larger_number(second, x[i]);
}
for (int tile = at.lane; tile < tiles.count; tile += mc::kLanes) {
  second = tile == best_tile ? second : mc::larger_number(second, tiles.summaries[tile].peak);
}
second = mc::lanes_max(second);
if (at.lane == 0) {
  const float weight = mc::weight_of(mc::gap_of(softmax.curve, second));
  margin[0] = mc::at_least(1 - weight, 0.0f) / softmax.mass;
}
