// A simdgroup takes two tiles, and reads only those that reach the cutoff of min_p.

#include "open_logits.h"

const mc::Tiles tiles = mc::tiles_of(summaries, row.vocab);
const float peak = mc::peak_of(tiles, at.lane);
const float scaled_by = mc::scoring_temperature(settings.temperature);
const mc::Curve curve = mc::curve_from(peak, scaled_by, row.softcap);
auto kept = row;
kept.cutoff = settings.min_p >= 0 && settings.min_p <= 1
                  ? mc::larger_number(row.cutoff, mc::min_p_cutoff(curve, peak, settings.min_p))
                  : mc::not_a_number();
if (at.x == 0) {
  new_cutoff[0] = kept.cutoff;
}

const int first = at.x / mc::kLanes * 2;
MC_NO_UNROLL
for (int tile = first; tile < mc::at_most(first + 2, tiles.count); ++tile) {
  mc::Summary summary = tiles.summaries[tile];
  // A mass of NaN must reach the merge, whatever the tile's peak.
  if (kept.cutoff > row.cutoff && !mc::is_nan(summary.mass)) {
    if (summary.peak < kept.cutoff) {
      summary = mc::Summary{-mc::infinity(), 0, 0};
    } else {
      summary = mc::summarize(kept, tile, at.lane, scaled_by);
    }
  }
  if (at.lane == 0) {
    reinterpret_cast<MC_IN_DEVICE mc::Summary*>(new_summaries)[tile] = summary;
  }
}
