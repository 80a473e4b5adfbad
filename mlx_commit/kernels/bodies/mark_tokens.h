// A thread writes one word of each mask. Its threadgroup reads all the ids, and keeps those in its
// own window of words. The window gets as many places in the table as it has ids. Its tokens take
// the first of those, each at the rank of its bit, so nothing is sorted.

#include "../table.h"

MC_SHARED mc::Scratch scratch;
MC_SHARED mc::Counter suppressed_window[mc::kLargestGroup];
MC_SHARED mc::Counter adjusted_window[mc::kLargestGroup];
MC_SHARED int bits_before[mc::kLargestGroup];
MC_SHARED mc::Counter tallies[mc::kTallies];
const mc::Group group = mc::group_of(at, &scratch);
const auto lists = mc::lists_of(recent_ids, generated_ids, bias_ids, settings);
const int first = (at.x - at.index) * mc::kMaskWord;
const int end = first + mc::at_most(at.group_size * mc::kMaskWord, settings.vocab - first);

mc::counter_clear(suppressed_window + at.index);
mc::counter_clear(adjusted_window + at.index);
mc::group_barrier();
for (int i = at.index; i < suppress_ids.length; i += at.group_size) {
  mc::mark(suppressed_window, first, end, mc::Long(suppress_ids.values[i]));
}
int first_place = 0;
int end_place = 0;
int listed = 0;
for (int i = at.index; i < adjusted_ids_length; i += at.group_size) {
  const int token = mc::listed_at(lists, i).token;
  mc::mark(adjusted_window, first, end, token);
  first_place += token < first ? 1 : 0;
  end_place += token < end ? 1 : 0;
  listed += token < settings.vocab ? 1 : 0;
}
first_place = mc::group_sum(group, first_place);
end_place = mc::group_sum(group, end_place);
listed = mc::group_sum(group, listed);

const uint32_t bits = mc::counter_read(adjusted_window + at.index);
int earlier = 0;
for (int i = 0; i < at.index; ++i) {
  earlier += mc::count_bits(mc::counter_read(adjusted_window + i));
}
bits_before[at.index] = earlier;
const int distinct = mc::group_sum(group, mc::count_bits(bits));

for (int base = 0; base < distinct; base += mc::kTallies) {
  for (int i = at.index; i < mc::kTallies; i += at.group_size) {
    mc::counter_clear(tallies + i);
  }
  mc::group_barrier();
  for (int i = at.index; i < adjusted_ids_length; i += at.group_size) {
    const mc::Listed entry = mc::listed_at(lists, i);
    if (entry.token >= first && entry.token < end) {
      const int word = (entry.token - first) / mc::kMaskWord;
      const uint32_t lower = (1u << entry.token % mc::kMaskWord) - 1;
      const int slot = bits_before[word] - base +
                       mc::count_bits(mc::counter_read(adjusted_window + word) & lower);
      if (slot >= 0 && slot < mc::kTallies) {
        mc::counter_or(tallies + slot, entry.tally % mc::kCounted);
        mc::counter_add(tallies + slot, entry.tally & mc::kCounted);
      }
    }
  }
  mc::group_barrier();
  int slot = earlier - base;
  for (uint32_t rest = bits; rest; rest &= rest - 1, ++slot) {
    if (slot >= 0 && slot < mc::kTallies) {
      const int token = at.x * mc::kMaskWord + mc::count_bits(~rest & (rest - 1));
      const uint32_t tally = mc::counter_read(tallies + slot);
      const float bias = tally & mc::kBiased ? mc::bias_of(bias_ids, biases.values, token) : 0.0f;
      const float count = float(tally / mc::kCounted);
      adjusted_ids[first_place + base + slot] = token;
      mc::write_adjustment(
          adjustments, first_place + base + slot, lists.is_valid ? bias : mc::not_a_number(),
          tally & mc::kScaled ? settings.repetition_penalty : 1.0f,
          count > 0 ? settings.presence_penalty + count * settings.frequency_penalty : 0.0f);
    }
  }
  mc::group_barrier();
}

// The window's other places repeat its last token, and those past all the windows hold none.
const int last =
    mc::group_max(group, bits ? at.x * mc::kMaskWord + 31 - mc::leading_zeros(bits) : 0);
for (int place = first_place + distinct + at.index; place < end_place; place += at.group_size) {
  adjusted_ids[place] = last;
  mc::write_adjustment(adjustments, place, 0, 1, 0);
}
if (at.x < launch.width) {
  suppressed[at.x] = mc::counter_read(suppressed_window + at.index);
  adjusted[at.x] = bits;
  for (int place = listed + at.x; place < adjusted_ids_length; place += launch.width) {
    adjusted_ids[place] = mc::kLargestInt;
    mc::write_adjustment(adjustments, place, 0, 1, 0);
  }
}
