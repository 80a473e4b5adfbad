// The one full read of the logits. There is no threadgroup memory and no barrier.

#include "open_logits.h"

const int tile_count = mc::tile_count(row.vocab);
const int first = at.x / mc::kLanes * mc::kTilesPerSimdgroup;
const int end = mc::at_most(first + mc::kTilesPerSimdgroup, tile_count);
MC_NO_UNROLL
for (int tile = first; tile < end; ++tile) {
  const mc::Summary summary =
      mc::summarize(row, tile, at.lane, mc::scoring_temperature(row_temperature), settings.softcap);
  if (at.lane == 0) {
    reinterpret_cast<MC_IN_DEVICE mc::Summary*>(summaries)[mc::Long(at.row) * tile_count + tile] =
        summary;
  }
}
