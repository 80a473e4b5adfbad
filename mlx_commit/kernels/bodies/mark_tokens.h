// A thread writes one word of each mask. Its threadgroup reads all the ids, and keeps those in its
// own words. Then each entry of the table finds its place by counting those that belong before it.

#include "../table.h"

MC_SHARED mc::Counter suppressed_window[mc::kLargestGroup];
MC_SHARED mc::Counter adjusted_window[mc::kLargestGroup];
const auto lists = mc::lists_of(recent_ids, bias_ids, biases.values, settings.vocab);
const mc::Long first = mc::Long(at.x - at.index) * mc::kMaskWord;

mc::counter_clear(suppressed_window + at.index);
mc::counter_clear(adjusted_window + at.index);
mc::group_barrier();
for (int i = at.index; i < suppress_ids.length; i += at.group_size) {
  const mc::Long token = mc::Long(suppress_ids.values[i]);
  mc::mark(suppressed_window, at.group_size, first, token < settings.vocab ? token : -1);
}
for (int i = at.index; i < adjusted_ids_length; i += at.group_size) {
  mc::mark(adjusted_window, at.group_size, first, mc::listed_at(lists, i).token);
}
mc::group_barrier();
if (at.x >= launch.width) {
  return;
}
suppressed[at.x] = mc::counter_read(suppressed_window + at.index);
adjusted[at.x] = mc::counter_read(adjusted_window + at.index);

const bool is_valid = settings.repetition_penalty >= mc::smallest_normal() &&
                      mc::is_finite(settings.repetition_penalty) &&
                      mc::is_finite(settings.presence_penalty) &&
                      mc::is_finite(settings.frequency_penalty);
for (int own = at.x; own < adjusted_ids_length; own += launch.width) {
  mc::Listed totals = {mc::listed_at(lists, own).token, 0, 0};
  int place = 0;
  for (int i = 0; i < adjusted_ids_length; ++i) {
    const mc::Listed other = mc::listed_at(lists, i);
    place += other.token < totals.token + (i < own ? 1 : 0) ? 1 : 0;
    if (other.token == totals.token) {
      totals.bias += other.bias;
      totals.occurrences += other.occurrences;
    }
  }
  const bool is_penalized = is_valid && totals.occurrences > 0;
  const float deduction =
      settings.presence_penalty + float(totals.occurrences) * settings.frequency_penalty;
  const auto adjustment = adjustments + mc::Long(place) * mc::kAdjustment;
  adjusted_ids[place] = totals.token;
  adjustment[0] = is_valid ? totals.bias : mc::not_a_number();
  adjustment[1] = is_penalized ? settings.repetition_penalty : 1.0f;
  adjustment[2] = is_penalized ? deduction : 0.0f;
}
