// One simdgroup to a position.

#include "open_drafts.h"
#include "open_softmax.h"

mc::Trial trial = {-1, 0};
if (mc::draws(keys, settings) && softmax.usable) {
  const auto drafter = mc::drafter_at(drafts, index, edits, settings);
  const mc::Dice dice = mc::dice_of(keys, at.row, 0);
  trial.token = drafter.draft;
  if (mc::uniform(dice, mc::kAside, 0) * mc::drafted_probability(drafter, drafter.draft) >=
      mc::target_probability(row, softmax, drafter.draft)) {
    trial = mc::redraw(row, tiles, softmax, drafter, 1.0f, settings.attempts, dice, at.lane);
  }
}
if (at.lane == 0) {
  *reinterpret_cast<MC_IN_DEVICE mc::Trial*>(new_trials) = trial;
}
