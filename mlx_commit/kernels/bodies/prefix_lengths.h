#include "../policy.h"
#include "open_canvas.h"

const int prefix = mc::affordable(group, failure_rate, valid_mask, canvas, settings.failure_budget);
if (group.index == 0) {
  commit_lengths[0] = prefix;
}
