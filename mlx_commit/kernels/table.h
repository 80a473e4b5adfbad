// The lists of ids that mark_tokens turns into a table of adjustments.

#include "group.h"

// A token's tally has a bit for each of the first two, and counts the third above them.
enum { kScaled = 1, kBiased = 2, kCounted = 4 };
// How many of a threadgroup's tokens are tallied at a time.
enum { kTallies = 2048 };

template <typename Recent, typename Generated, typename Biased>
struct Lists {
  Optional<Recent> recent_ids;
  Optional<Generated> generated_ids;
  Optional<Biased> bias_ids;
  int vocab;
  uint recent_tally;  // what an id in that list adds to its token's
  uint generated_tally;
  bool is_valid;
};

template <typename Recent, typename Generated, typename Biased>
MC_FUNCTION Lists<Recent, Generated, Biased> lists_of(Optional<Recent> recent_ids,
                                                      Optional<Generated> generated_ids,
                                                      Optional<Biased> bias_ids, Edits settings) {
  const bool is_valid =
      settings.repetition_penalty >= smallest_normal() && is_finite(settings.repetition_penalty) &&
      is_finite(settings.presence_penalty) && is_finite(settings.frequency_penalty);
  const bool deducts = settings.presence_penalty != 0 || settings.frequency_penalty != 0;
  const uint counted = deducts ? uint(kCounted) : 0u;
  const uint scaled = settings.repetition_penalty != 1 ? uint(kScaled) : 0u;
  const uint recent = generated_ids.given ? scaled : scaled | counted;
  return Lists<Recent, Generated, Biased>{recent_ids, generated_ids, bias_ids, settings.vocab,
                                          recent,     counted,       is_valid};
}

struct Listed {
  int token;  // the largest int for padding, and for an id whose penalties are off
  uint tally;
};

// The three lists, end to end.
template <typename L>
MC_FUNCTION Listed listed_at(L lists, int i) {
  const int generated = i - lists.recent_ids.length;
  const int biased = generated - lists.generated_ids.length;
  Long id = -1;
  uint tally = kBiased;
  if (generated < 0) {
    id = Long(lists.recent_ids.values[i]);
    tally = lists.recent_tally;
  } else if (biased < 0) {
    id = Long(lists.generated_ids.values[generated]);
    tally = lists.generated_tally;
  } else if (lists.bias_ids.given) {
    id = Long(lists.bias_ids.values[biased]);
  }
  if (!lists.is_valid) {
    return Listed{0, 0};
  }
  return Listed{tally && id >= 0 && id < lists.vocab ? int(id) : int(kLargestInt), tally};
}

// In the order of the list, so that every run rounds alike.
template <typename Biased>
MC_FUNCTION float bias_of(Optional<Biased> ids, const MC_IN_DEVICE float* biases, int token) {
  float total = 0;
  for (int i = 0; i < ids.length; ++i) {
    total += Long(ids.values[i]) == token ? biases[i] : 0.0f;
  }
  return total;
}

MC_FUNCTION void write_adjustment(MC_IN_DEVICE float* table, int place, float bias, float penalty,
                                  float deduction) {
  MC_IN_DEVICE float* adjustment = table + Long(place) * kAdjustment;
  adjustment[0] = bias;
  adjustment[1] = penalty;
  adjustment[2] = deduction;
}

// Sets a token's bit, if it is in the window of a mask that runs from `first` to before `end`.
MC_FUNCTION void mark(MC_IN_GROUP Counter* window, int first, int end, Long token) {
  if (token >= first && token < end) {
    counter_or(window + (token - first) / kMaskWord, 1u << uint(token % kMaskWord));
  }
}
