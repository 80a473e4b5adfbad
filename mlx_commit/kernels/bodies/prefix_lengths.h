#include "../policy.h"
#include "open_canvas.h"

const mc::Selection settings = mc::read_settings<mc::Selection>(launch_words);
const auto valid = mc::if_given(launch.given.valid_mask, valid_mask, start);
const int prefix =
    mc::affordable(group, failure_rate + start, valid, canvas, settings.failure_budget);
if (group.index == 0) {
  commit_lengths[at.row] = prefix;
}
