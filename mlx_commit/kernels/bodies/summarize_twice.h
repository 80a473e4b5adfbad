// As summarize_tiles, and for the unedited logits too, while each tile is still in the cache.
// The peaks are those of the unedited logits.

#include "open_logits.h"

const int first = at.x / mc::kLanes * 2;
const int end = mc::at_most(first + 2, mc::tile_count(row.vocab));
const float scaled_by = mc::scoring_temperature(settings.temperature);
MC_NO_UNROLL
for (int tile = first; tile < end; ++tile) {
  const mc::Summary summary = mc::summarize(row, tile, at.lane, scaled_by);
  const mc::Summary own =
      mc::summarize_with_peaks(mc::unedited(row), tile, at.lane, 1.0f, new_peaks, new_peaks_length);
  if (at.lane == 0) {
    reinterpret_cast<MC_IN_DEVICE mc::Summary*>(new_summaries)[tile] = summary;
    reinterpret_cast<MC_IN_DEVICE mc::Summary*>(new_own)[tile] = own;
  }
}
