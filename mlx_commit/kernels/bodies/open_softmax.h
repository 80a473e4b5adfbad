// How a kernel starts that follows summarize_tiles. Every simdgroup merges the summaries.

#include "open_logits.h"

const mc::Tiles tiles = mc::tiles_of(summaries, at.row, row.vocab);
const mc::Softmax softmax = mc::merge_tiles(tiles, at.lane, row_temperature, settings.softcap);
