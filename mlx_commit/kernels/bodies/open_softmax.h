// How a kernel starts that follows summarize_tiles. Every simdgroup merges the summaries.

#include "open_logits.h"

const mc::Tiles tiles = mc::tiles_of(summaries, row.vocab);
const mc::Softmax softmax = mc::softmax_of(row, tiles, at.lane, settings.temperature);
