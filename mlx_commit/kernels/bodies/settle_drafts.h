// One simdgroup to a position.

#include "../drafts.h"
#include "open_softmax.h"

const int index = draft_ids.given ? at.row % draft_ids.run : 0;
const mc::Long draft = index < draft_ids.length ? mc::Long(draft_ids.values[index]) : -1;
const bool has_draft = draft >= 0 && draft < row.vocab;
const bool is_described = has_draft && draft_logits.given;
auto drafted = draft_logits;
drafted.values += is_described ? index * draft_logits.row_step : 0;
const auto drafter = mc::drafter_of(
    mc::row_of(drafted, row.vocab, edits,
               is_described&& draft_cutoff.given ? draft_cutoff.values[index] : -mc::infinity()),
    mc::curve_from(is_described ? draft_peak.values[index] : 0.0f, softmax.curve.temperature,
                   settings.softcap),
    is_described ? draft_confidence.values[index] : 0.0f, draft);

int token = -1;
if (softmax.usable && !(keys.given && settings.temperature > 0)) {
  token = mc::greedy_token(row, tiles, softmax.peak, at.lane);
} else if (softmax.usable) {
  const mc::Dice dice = mc::dice_of(keys, at.row, 0);
  token = has_draft ? int(draft) : 0;
  bool is_settled =
      has_draft && mc::uniform(dice, mc::kAside, 0) * mc::drafted_probability(drafter, token) <
                       mc::target_probability(row, softmax, token);
  // An attempt succeeds as often as a draft is rejected, so a position needs one on average. After
  // the last comes a whole pass, and if that finds no excess, any draw from the target will do.
  MC_NO_UNROLL
  for (int attempt = 0; !is_settled; ++attempt) {
    const mc::Dice fresh = mc::further(dice, attempt);
    if (has_draft && attempt == settings.attempts) {
      token = mc::draw_excess(row, softmax, drafter, fresh, at.lane);
      is_settled = token >= 0;
    } else {
      token = mc::draw_token(row, tiles, softmax.curve, fresh, at.lane);
      is_settled =
          !has_draft || attempt > settings.attempts ||
          mc::uniform(fresh, mc::kAside, 0) * mc::target_probability(row, softmax, token) >=
              mc::drafted_probability(drafter, token);
    }
  }
}
if (at.lane == 0) {
  token_ids[0] = token;
}
