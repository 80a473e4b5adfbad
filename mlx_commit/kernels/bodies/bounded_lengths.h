#include "../policy.h"
#include "open_canvas.h"

const mc::Selection settings = mc::read_settings<mc::Selection>(launch_words);
const mc::Stops stops = {stop_ids, settings.stop_count};
const auto valid = mc::if_given(launch.given.valid_mask, valid_mask, start);
const int limit = mc::length_limit(mc::if_given(launch.given.remaining, remaining, at.row), canvas);
const int prefix =
    mc::affordable(group, failure_rate + start, valid, limit, settings.failure_budget);
const mc::Long bounded =
    mc::through_first_stop(group, stops, token_ids + start,
                           mc::if_given(launch.given.positions, positions, 0), canvas, prefix);
if (group.index == 0) {
  mc::put(commit_lengths + at.row, bounded);
}
