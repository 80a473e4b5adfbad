// Lists of ids become masks and a table of adjustments, sorted by counting.
#include "contract.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

void set_bit(uint32_t* mask, int64_t id) {
  mask[id / kMaskWord] |= 1u << id % kMaskWord;
}

// Calls visit(token, bias, occurrences) for each entry of the table.
template <typename Visitor>
void visit_entries(const MarkTokensCall& call, int64_t row, int vocab, Visitor visit) {
  const Values recent_ids = call.recent_ids[row], bias_ids = call.bias_ids[row];
  const float* biases = call.biases.at<float>(row);
  for (int64_t entry = 0; entry < call.adjusted_ids.length; ++entry) {
    const int64_t biased = entry - call.recent_ids.length;
    const int64_t id = biased < 0 ? recent_ids.integer(entry)
                       : bias_ids ? bias_ids.integer(biased)
                                  : -1;
    if (id < 0 || id >= vocab) {
      visit(vocab - 1, 0.0f, 0);
    } else {
      biased < 0 ? visit(id, 0.0f, 1) : visit(id, biases[biased], 0);
    }
  }
}

bool is_finite(float value) {
  return value >= -FLT_MAX && value <= FLT_MAX;
}

struct Totals {
  float bias;
  uint32_t occurrences, entries;
};
static_assert(sizeof(Totals) == kAdjustment * sizeof(float), "totals are kept in the output");

void make_table(const MarkTokensCall& call, int64_t row, const Edits& settings) {
  uint32_t* mask = call.adjusted.at<uint32_t>(row);
  __builtin_memset(mask, 0, call.adjusted.length * sizeof(uint32_t));
  visit_entries(call, row, settings.vocab, [&](int64_t id, float, int) { set_bit(mask, id); });

  // A token's rank among those that are adjusted is the number of bits before its own.
  uint32_t* bits_before = static_cast<uint32_t*>(call.scratch);
  int64_t distinct = 0;
  for (int64_t first = 0, words = call.adjusted.length; first < words; first += kLanes) {
    if (first + kLanes <= words && !any(load<Ints>(mask + first) != 0)) {
      continue;
    }
    for (int64_t word = first; word < min(first + kLanes, words); ++word) {
      bits_before[word] = distinct;
      distinct += __builtin_popcount(mask[word]);
    }
  }
  int32_t* ids = call.adjusted_ids.at<int32_t>(row);
  float* table = call.adjustments.at<float>(row);
  __builtin_memset(table, 0, distinct * sizeof(Totals));
  visit_entries(call, row, settings.vocab, [&](int64_t id, float bias, int occurrences) {
    const uint32_t lower = mask[id / kMaskWord] & ((1u << id % kMaskWord) - 1);
    const int64_t rank = bits_before[id / kMaskWord] + __builtin_popcount(lower);
    const auto totals = load<Totals>(table + rank * kAdjustment);
    ids[rank] = id;
    store(table + rank * kAdjustment,
          Totals{totals.bias + bias, totals.occurrences + occurrences, totals.entries + 1});
  });

  const bool is_valid =
      settings.repetition_penalty >= FLT_MIN && is_finite(settings.repetition_penalty) &&
      is_finite(settings.presence_penalty) && is_finite(settings.frequency_penalty);
  // From the back, so that no token's entries overwrite totals that are still to be read.
  for (int64_t rank = distinct - 1, entry = call.adjusted_ids.length; rank >= 0; --rank) {
    const int32_t id = ids[rank];
    const auto totals = load<Totals>(table + rank * kAdjustment);
    const bool is_penalized = is_valid && totals.occurrences;
    const float adjustment[kAdjustment] = {
        is_valid ? totals.bias : kNan, is_penalized ? settings.repetition_penalty : 1,
        is_penalized ? settings.presence_penalty + totals.occurrences * settings.frequency_penalty
                     : 0};
    for (uint32_t copy = 0; copy < totals.entries; ++copy) {
      ids[--entry] = id;
      __builtin_memcpy(table + entry * kAdjustment, adjustment, sizeof(adjustment));
    }
  }
}

}  // namespace

void mark_tokens(const MarkTokensCall& call) {
  for (int64_t row = call.begin; row < call.end; ++row) {
    const Edits settings = call.settings(row);
    uint32_t* suppressed = call.suppressed.at<uint32_t>(row);
    __builtin_memset(suppressed, 0, call.suppressed.length * sizeof(uint32_t));
    const Values ids = call.suppress_ids[row];
    for (int64_t i = 0; i < call.suppress_ids.length; ++i) {
      if (const int64_t id = ids.integer(i); id >= 0 && id < settings.vocab) {
        set_bit(suppressed, id);
      }
    }
    make_table(call, row, settings);
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
