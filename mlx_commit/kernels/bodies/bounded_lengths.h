#include "../policy.h"
#include "open_canvas.h"

const int limit = mc::length_limit(remaining, canvas);
const int prefix = mc::affordable(group, failure_rate, valid_mask, limit, settings.failure_budget);
const mc::Long bounded =
    mc::through_first_stop(group, stop_ids, token_ids, positions, canvas, prefix);
if (group.index == 0) {
  mc::put(commit_lengths, bounded);
}
