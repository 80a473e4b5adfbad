#include "../policy.h"
#include "open_canvas.h"
#include "read_state.h"

const mc::Decision decision =
    mc::decide(group, settings, stop_ids, state, mc::proposal(sampled_ids, normal_failure),
               mc::proposal(greedy_ids, jump_failure), previous_failure, valid_mask);

#include "write_decision.h"
