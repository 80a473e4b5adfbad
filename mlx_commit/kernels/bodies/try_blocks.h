// The simdgroup of a row's first position weighs the prefixes, and tests them from the longest
// down until one is sure to pass. It walks out and back in one loop, which keeps one copy of the
// code that opens a position.

#include "open_drafts.h"

if (index > 0) {
  return;
}
const auto tried = reinterpret_cast<MC_IN_DEVICE mc::Trial*>(new_trials);
for (int i = 0; at.lane == 0 && i <= draft_ids.length; ++i) {
  tried[i] = mc::Trial{mc::kFailed, 0};
}
#include "open_logits.h"

const mc::Tiles tiles = mc::tiles_of(summaries, row.vocab);
float weight = 1;
bool is_outward = true;
bool may_fail = mc::draws(keys, settings);
MC_NO_UNROLL
for (int i = 0; may_fail; i += is_outward ? 1 : -1) {
  auto own_logits = logits;
  own_logits.values += i * logits.row_step;
  const mc::TokenEdits own_edits = mc::later(edits, i);
  const float own_cutoff = mc::by_row(mc::later(cutoff, i), -mc::infinity());
  const auto own = mc::row_of(own_logits, row.vocab, own_edits, own_cutoff, settings.softcap);
  const mc::Tiles own_tiles = {tiles.summaries + mc::Long(i) * tiles.count, tiles.count};
  const mc::Softmax target = mc::softmax_of(own, own_tiles, at.lane, settings.temperature);
  const auto drafter = mc::drafter_at(drafts, i, own_edits, settings);

  if (is_outward) {
    const float kept = weight * mc::target_probability(own, target, drafter.draft);
    is_outward = kept > mc::smallest_normal();
    if (is_outward) {
      if (at.lane == 0) {
        tried[i].token = mc::same_bits<int>(weight);  // until the way back
      }
      weight = mc::at_most(kept / mc::drafted_probability(drafter, drafter.draft), 1.0f);
      continue;
    }
  } else {
    weight = mc::lanes_max(at.lane == 0 ? mc::same_bits<float>(tried[i].token) : 0.0f);
  }

  const mc::Dice dice = mc::dice_of(keys, at.row + i, 0);
  mc::Trial trial = {mc::kFailed, 0};
  if (target.usable) {
    trial = mc::redraw(own, own_tiles, target, drafter, weight, settings.attempts, dice, at.lane);
  } else if (mc::uniform(dice, mc::kAside, 0) < weight) {
    trial.token = -1;
  }
  if (at.lane == 0) {
    tried[i] = trial;
  }
  may_fail = trial.open_weight > 0 ? weight < 1 : trial.token == mc::kFailed;
}
