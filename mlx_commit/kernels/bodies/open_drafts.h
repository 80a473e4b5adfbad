// How a kernel starts that verifies drafts. A position that draws nothing ends here.

#include "../drafts.h"
#include "open_softmax.h"

const bool is_valid = settings.draft_temperature >= 0;
if (!(keys.given && settings.temperature > 0 && is_valid)) {
  const int greedy = mc::greedy_token(row, tiles, softmax, at.lane);
  if (at.lane == 0) {
    token_ids[0] = softmax.usable && is_valid ? greedy : -1;
  }
  return;
}
const int index = draft_ids.given ? at.row % draft_ids.run : 0;
const auto drafts =
    mc::drafts_of(draft_ids, draft_logits, draft_peak, draft_confidence, draft_cutoff);
