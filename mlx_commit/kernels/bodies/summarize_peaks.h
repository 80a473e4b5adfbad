// As summarize_tiles, with the peaks that lead a later kernel to the best tokens.

#include "open_logits.h"

const int first = at.x / mc::kLanes * 2;
const int end = mc::at_most(first + 2, mc::tile_count(row.vocab));
const float scaled_by = mc::scoring_temperature(settings.temperature);
MC_NO_UNROLL
for (int tile = first; tile < end; ++tile) {
  const mc::Summary summary =
      mc::summarize_with_peaks(row, tile, at.lane, scaled_by, new_peaks, new_peaks_length);
  if (at.lane == 0) {
    reinterpret_cast<MC_IN_DEVICE mc::Summary*>(new_summaries)[tile] = summary;
  }
}
