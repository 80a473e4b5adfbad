// How a stage starts that weighs drafts.

#include "../drafts.h"

const int index = mc::place_among(draft_ids, at.row);
const auto drafts =
    mc::drafts_of(draft_ids, draft_logits, draft_peak, draft_confidence, draft_cutoff);
