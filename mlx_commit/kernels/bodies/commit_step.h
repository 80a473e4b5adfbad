#include "../step.h"
#include "open_canvas.h"
#include "read_state.h"

const mc::Step settings = mc::read_settings<mc::Step>(launch_words);
const mc::Stops stops = {stop_ids, settings.selection.stop_count};
const auto stats =
    mc::statistics(sampled_confidence + start, greedy_confidence + start, entropy + start, valid);
const auto sampled =
    mc::proposal(sampled_ids + start, mc::failure_rates(settings.confidence, stats, false));
const auto greedy =
    mc::proposal(greedy_ids + start, mc::failure_rates(settings.confidence, stats, true));
const mc::Decision decision = mc::decide(group, settings.selection, stops, state, sampled, greedy,
                                         previous_failure + start, stats);

#include "write_decision.h"

for (int i = group.index; i < canvas; i += group.size) {
  const bool is_shifted = i < canvas - decision.length;
  next_failure[start + i] = is_shifted ? mc::rate_at(sampled.rates, i + decision.length) : 1.0f;
}
if (group.index == 0) {
  reasons[at.row] = mc::reason_for(decision.length > 0, decision.jumps, decision.stops);
}
