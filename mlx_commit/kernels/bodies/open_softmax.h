// How a kernel starts that follows summarize_tiles. Every simdgroup merges the summaries.

#include "open_logits.h"

const mc::Tiles tiles = mc::tiles_of(summaries, row.vocab);
// A cutoff of NaN makes the position unusable, as a temperature of NaN does.
const mc::Softmax softmax = mc::merge_tiles(
    tiles, at.lane, mc::is_nan(row.cutoff) ? row.cutoff : settings.temperature, settings.softcap);
