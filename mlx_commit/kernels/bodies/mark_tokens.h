// A thread writes one word. Its threadgroup reads all the ids, and keeps those in its own words.

#include "open_launch.h"

MC_SHARED mc::Counter window[mc::kLargestGroup];
const int vocab = mc::read_settings<mc::Scoring>(launch_words).vocab;
const mc::Long first = mc::Long(at.x - at.index) * mc::kMarksPerWord;
const mc::Long end = mc::at_most(first + at.group_size * mc::kMarksPerWord, mc::Long(vocab));
const int recent_count = recent_ids_shape[1];

mc::counter_clear(window + at.index);
mc::group_barrier();
for (int i = at.index; i < recent_count + suppress_ids_shape[0]; i += at.group_size) {
  const bool is_recent = i < recent_count;
  const mc::Long token = is_recent ? mc::Long(recent_ids[mc::Long(at.row) * recent_count + i])
                                   : mc::Long(suppress_ids[i - recent_count]);
  if (token >= first && token < end) {
    const int slot = int(token - first);
    const uint32_t mark = is_recent ? mc::kRepeated : mc::kSuppressed;
    mc::counter_or(window + slot / mc::kMarksPerWord, mark << (slot % mc::kMarksPerWord * 2));
  }
}
mc::group_barrier();
if (at.x < launch.width) {
  marks[mc::Long(at.row) * launch.width + at.x] = mc::counter_read(window + at.index);
}
