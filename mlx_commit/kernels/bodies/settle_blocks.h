// The simdgroup of a row's first position weighs the prefixes, and tests them from the longest
// down. It walks out and back in one loop, which keeps one copy of the code that opens a position.

for (int i = at.lane; i < notes_length; i += mc::kLanes) {
  notes[i] = 0;  // Only a CPU needs them.
}
#include "open_drafts.h"

if (index > 0) {
  return;
}
for (int i = 0; at.lane == 0 && i <= draft_ids.length; ++i) {
  token_ids[i] = -1;
}

float weight = 1;
bool is_outward = true;
int token = mc::kFailed;
int kept_drafts = 0;
MC_NO_UNROLL
for (int i = 0; token == mc::kFailed; i += is_outward ? 1 : -1) {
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
        token_ids[i] = mc::same_bits<int>(weight);  // until the way back
      }
      weight = mc::at_most(kept / mc::drafted_probability(drafter, drafter.draft), 1.0f);
      continue;
    }
  } else {
    weight = mc::lanes_max(at.lane == 0 ? mc::same_bits<float>(token_ids[i]) : 0.0f);
  }

  const mc::Dice dice = mc::dice_of(keys, at.row + i, 0);
  if (target.usable) {
    token = mc::redraw(own, own_tiles, target, drafter, weight, settings.attempts, dice, at.lane);
  } else if (mc::uniform(dice, mc::kAside, 0) < weight) {
    token = -1;
  }
  if (at.lane == 0) {
    token_ids[i] = mc::at_least(token, -1);
  }
  kept_drafts = i;
}
for (int i = 0; at.lane == 0 && i < kept_drafts; ++i) {
  token_ids[i] = int(draft_ids.values[i]);
}
