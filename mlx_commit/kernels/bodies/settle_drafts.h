// One simdgroup to a position.

#include "open_drafts.h"

int token = -1;
if (softmax.usable) {
  const auto drafter = mc::drafter_at(drafts, index, edits, settings);
  const mc::Dice dice = mc::dice_of(keys, at.row, 0);
  token = drafter.draft;
  if (mc::uniform(dice, mc::kAside, 0) * mc::drafted_probability(drafter, token) >=
      mc::target_probability(row, softmax, token)) {
    token = mc::redraw(row, tiles, softmax, drafter, 1.0f, settings.attempts, dice, at.lane);
  }
}
if (at.lane == 0) {
  token_ids[0] = token;
}
