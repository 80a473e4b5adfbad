#include "../step.h"
#include "open_canvas.h"
#include "read_state.h"

const auto stats = mc::statistics(sampled_confidence, greedy_confidence, entropy, valid_mask);
const auto sampled =
    mc::proposal(sampled_ids, mc::failure_rates(settings.confidence, stats, false));
const auto greedy = mc::proposal(greedy_ids, mc::failure_rates(settings.confidence, stats, true));
const mc::Decision decision = mc::decide(group, settings.selection, stop_ids, state, sampled,
                                         greedy, previous_failure, stats);

#include "write_decision.h"

for (int i = group.index; i < canvas; i += group.size) {
  const bool is_shifted = i < canvas - decision.length;
  next_failure[i] = is_shifted ? mc::rate_at(sampled.rates, i + decision.length) : 1.0f;
}
if (group.index == 0) {
  reasons[0] = mc::reason_for(decision.length > 0, decision.jumps, decision.stops);
}
