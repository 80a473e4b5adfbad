// Lists of ids become masks and a table of adjustments, in time that is linear in their length.
#include "contract.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

void set_bit(uint32_t* mask, uint32_t id) {
  mask[id / kMaskWord] |= 1u << id % kMaskWord;
}

// Calls visit(token, its place in the list) for each id of a row's list that is in the vocabulary.
template <typename Visitor>
ALWAYS_INLINE void visit_ids(const Operand& list, int64_t row, uint32_t vocab, Visitor visit) {
  const int64_t length = list.length;
  int64_t i = 0;
  // A history is a buffer of int32, whose padding is passed over a vector at a time.
  const int32_t* ids = list.tensor.type == Type::kInt32 ? list.at<int32_t>(row) : nullptr;
  for (; ids && i + kLanes <= length; i += kLanes) {
    if (any(load<Ints>(ids + i) >= 0)) {
      for (int64_t j = i; j < i + kLanes; ++j) {
        if (const uint32_t id = ids[j]; id < vocab) {
          visit(id, j);
        }
      }
    }
  }
  for (const Values values = list[row]; i < length; ++i) {
    if (const uint64_t id = values.integer(i); id < vocab) {
      visit(id, i);
    }
  }
}

bool is_finite(float value) {
  return value >= -FLT_MAX && value <= FLT_MAX;
}

// Each token is listed once. Returns how many there are.
int64_t make_table(const MarkTokensCall& call, int64_t row, const Edits settings) {
  uint32_t* mask = call.adjusted.at<uint32_t>(row);
  int32_t* ids = call.adjusted_ids.at<int32_t>(row);
  float* table = call.adjustments.at<float>(row);
  const auto write = [=](int64_t rank, float bias, float penalty, float deduction) {
    float* adjustment = table + rank * kAdjustment;
    adjustment[0] = bias, adjustment[1] = penalty, adjustment[2] = deduction;
  };
  __builtin_memset(mask, 0, call.adjusted.length * sizeof(uint32_t));
  if (!(settings.repetition_penalty >= FLT_MIN && is_finite(settings.repetition_penalty) &&
        is_finite(settings.presence_penalty) && is_finite(settings.frequency_penalty))) {
    set_bit(mask, ids[0] = 0);
    write(0, kNan, 1, 0);
    return 1;
  }

  // Calls visit(list, whether the repetition penalty acts on it, whether the other two do).
  const auto visit_histories = [&](auto visit) {
    const bool scales = settings.repetition_penalty != 1;
    const bool counts = settings.presence_penalty != 0 || settings.frequency_penalty != 0;
    if (const bool counts_recent = counts && !call.generated_ids; scales || counts_recent) {
      visit(call.recent_ids, scales, counts_recent);
    }
    if (counts) {
      visit(call.generated_ids, false, true);
    }
  };
  const auto mark = [&](const Operand& list, auto...) {
    visit_ids(list, row, settings.vocab, [=](uint32_t id, int64_t) { set_bit(mask, id); });
  };
  visit_histories(mark);
  mark(call.bias_ids);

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
  const auto entry_of = [=](uint32_t id) {
    const uint32_t lower = mask[id / kMaskWord] & ((1u << id % kMaskWord) - 1);
    const int64_t rank = bits_before[id / kMaskWord] + __builtin_popcount(lower);
    ids[rank] = id;
    return table + rank * kAdjustment;
  };

  // Until the end, the place of the deduction holds the token's count.
  for (int64_t rank = 0; rank < distinct; ++rank) {
    write(rank, 0, 1, 0);
  }
  visit_histories([&](const Operand& list, bool scales, bool counts) {
    visit_ids(list, row, settings.vocab, [=](uint32_t id, int64_t) {
      float* entry = entry_of(id);
      if (scales) {
        entry[1] = settings.repetition_penalty;
      }
      entry[2] += counts;
    });
  });
  const float* biases = call.biases.at<float>(row);
  visit_ids(call.bias_ids, row, settings.vocab,
            [=](uint32_t id, int64_t i) { entry_of(id)[0] += biases[i]; });
  for (int64_t rank = 0; rank < distinct; ++rank) {
    float& count = table[rank * kAdjustment + 2];
    count = min(count, 1.0f) * settings.presence_penalty + count * settings.frequency_penalty;
  }
  return distinct;
}

}  // namespace

void mark_tokens(const MarkTokensCall& call) {
  for (int64_t row = call.begin; row < call.end; ++row) {
    const Edits settings = call.settings(row);
    uint32_t* suppressed = call.suppressed.at<uint32_t>(row);
    __builtin_memset(suppressed, 0, call.suppressed.length * sizeof(uint32_t));
    visit_ids(call.suppress_ids, row, settings.vocab,
              [=](uint32_t id, int64_t) { set_bit(suppressed, id); });
    int32_t* ids = call.adjusted_ids.at<int32_t>(row);
    for (int64_t i = make_table(call, row, settings), end = call.adjusted_ids.length; i < end;
         ++i) {
      ids[i] = INT32_MAX;
    }
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
