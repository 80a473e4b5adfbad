#include "../policy.h"
#include "open_canvas.h"
#include "read_state.h"

const mc::Selection settings = mc::read_settings<mc::Selection>(launch_words);
const mc::Stops stops = {stop_ids, settings.stop_count};
const mc::Decision decision = mc::decide(
    group, settings, stops, state, mc::proposal(sampled_ids + start, normal_failure + start),
    mc::proposal(greedy_ids + start, jump_failure + start), previous_failure + start, valid);

#include "write_decision.h"
