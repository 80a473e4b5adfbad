// One simdgroup to a tile. It reads nothing unless the position's trial is still open.

#include "open_drafts.h"
#include "open_logits.h"

const mc::Tiles tiles = mc::tiles_of(summaries, row.vocab);
const int tile = at.x / mc::kLanes;
if (tile >= tiles.count) {
  return;
}

const float weight = mc::read_record<mc::Trial>(trials.values).open_weight;
mc::Excess excess = {{0, -1}, 0};
if (weight > 0) {
  const mc::Softmax softmax = mc::softmax_of(row, tiles, at.lane, settings.temperature);
  const auto drafter = mc::drafter_at(drafts, index, edits, settings);
  const mc::Dice dice = mc::further(mc::dice_of(keys, at.row, 0), settings.attempts);
  excess = mc::excess_in(row, softmax, drafter, weight, dice, tile, at.lane);
}
if (at.lane == 0) {
  reinterpret_cast<MC_IN_DEVICE mc::Excess*>(new_excesses)[tile] = excess;
}
