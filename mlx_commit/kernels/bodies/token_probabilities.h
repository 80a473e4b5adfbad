// One simdgroup to a tile.

#include "open_softmax.h"

const int start = at.x / mc::kLanes * mc::kTile;
if (start >= row.vocab) {
  return;
}

float x[mc::kPerLane];
mc::load_weights(row, softmax.curve, start, at.lane, x);
const float peak_probability = 1 / softmax.mass;
MC_UNROLL
for (int i = 0; i < mc::kPerLane; ++i) {
  x[i] *= peak_probability;
}
mc::store_tile(probabilities, row.vocab, start, at.lane, x);
