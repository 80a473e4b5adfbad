#include "contract.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

// An integer that is lower for a better candidate: by score, NaN last, then by position.
uint64_t sort_key(float score, bool ascending, int64_t position) {
  const uint32_t bits = bit_cast<uint32_t>((ascending ? score : -score) + 0.0f);  // -0 becomes 0
  const uint32_t order = is_nan(score) ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1u << 31;
  return uint64_t{order} << 32 | position;
}

// Hands out keys from the lowest up. Rules seldom take many, so a heap beats a sort.
class Heap {
 public:
  Heap(uint64_t* keys, int64_t size) : keys_(keys), size_(size) {
    for (int64_t i = size / 2 - 1; i >= 0; --i) {
      sink(i, keys[i]);
    }
  }

  bool empty() const { return size_ == 0; }

  uint32_t pop_position() {
    const uint64_t lowest = keys_[0];
    --size_;
    sink(0, keys_[size_]);
    return static_cast<uint32_t>(lowest);
  }

 private:
  void sink(int64_t slot, uint64_t key) {
    for (int64_t child; (child = 2 * slot + 1) < size_; slot = child) {
      child += child + 1 < size_ && keys_[child + 1] < keys_[child];
      if (key <= keys_[child]) {
        break;
      }
      keys_[slot] = keys_[child];
    }
    keys_[slot] = key;
  }

  uint64_t* keys_;
  int64_t size_;
};

// Whether the candidate of this rank passes. `running` is the sum or product of those before it.
bool passes(const Acceptance& rule, float score, int64_t rank, float& running) {
  switch (rule.ranking) {
    case kEntropyBound: {
      const float earlier = running;
      running += score;
      return earlier <= rule.threshold;
    }
    case kFactor:
      return score >= max(1 - rule.factor / (rank + 1), rule.threshold);
    case kProduct:
      running *= score;
      return running >= rule.threshold;
    default:
      return rank <= rule.count;
  }
}

// Whether the rule's numbers, which may be a row's own, are in range.
bool is_valid(const Acceptance& rule, float highest_threshold) {
  return rule.threshold >= 0 && rule.threshold <= highest_threshold && rule.factor >= 0;
}

}  // namespace

void accept_threshold(const AcceptThresholdCall& call) {
  const int64_t canvas = call.scores.length;
  float buffer[Values::kChunk];
  for (int64_t row = call.begin; row < call.end; ++row) {
    const Acceptance rule = call.settings(row);
    const Values scores = call.scores[row];
    const uint8_t* candidates = call.candidates.at<uint8_t>(row);
    uint8_t* accepted = call.accepted.at<uint8_t>(row);
    if (!is_valid(rule, 1)) {
      __builtin_memset(accepted, 0, canvas);
      continue;
    }
    const float lowest =
        rule.strict ? __builtin_nextafterf(rule.threshold, kInfinity) : rule.threshold;
    uint8_t found = 0;
    for (int64_t start = 0; start < canvas; start += Values::kChunk) {
      const int count = min<int64_t>(Values::kChunk, canvas - start);
      const float* chunk = scores.floats(start, count, buffer);
      for (int i = 0; i < count; ++i) {
        found |= accepted[start + i] =
            (chunk[i] >= lowest) & (candidates ? candidates[start + i] : 1);
      }
    }

    uint64_t best = UINT64_MAX;
    for (int64_t i = 0; rule.at_least_one && !found && i < canvas; ++i) {
      best = !candidates || candidates[i] ? min(best, sort_key(scores.real(i), false, i)) : best;
    }
    if (best != UINT64_MAX) {
      accepted[static_cast<uint32_t>(best)] = 1;
    }
  }
}

void accept_ranked(const AcceptRankedCall& call) {
  const int64_t canvas = call.scores.length;
  uint64_t* keys = static_cast<uint64_t*>(call.scratch);
  for (int64_t row = call.begin; row < call.end; ++row) {
    const Acceptance rule = call.settings(row);
    const Values scores = call.scores[row];
    const bool* candidates = call.candidates.at<bool>(row);
    bool* accepted = call.accepted.at<bool>(row);
    __builtin_memset(accepted, 0, canvas);
    if (!is_valid(rule, rule.ranking == kEntropyBound ? kInfinity : 1) ||
        (rule.ranking == kTopK && rule.count <= 0)) {
      continue;
    }
    int64_t count = 0;
    for (int64_t i = 0; i < canvas; ++i) {
      keys[count] = sort_key(scores.real(i), rule.ascending, i);
      count += !candidates || candidates[i];
    }

    Heap heap(keys, count);
    float running = rule.ranking == kProduct ? 1 : 0;
    for (int64_t rank = 1; !heap.empty(); ++rank) {
      const uint32_t position = heap.pop_position();
      const float score = scores.real(position);
      if ((!passes(rule, score, rank, running) || is_nan(score)) && rank > 1) {
        break;
      }
      accepted[position] = true;
    }
  }
}

void accept_draft(const AcceptDraftCall& call) {
  const int64_t canvas = call.token_ids.length;
  for (int64_t row = call.begin; row < call.end; ++row) {
    const Acceptance rule = call.settings(row);
    const StopIds stops(call.stop_ids, row);
    const Values token_ids = call.token_ids[row], draft_ids = call.draft_ids[row];
    const bool* candidates = call.candidates.at<bool>(row);
    bool* accepted = call.accepted.at<bool>(row);
    __builtin_memset(accepted, 0, canvas);
    for (int64_t i = 0, length = 0; i < canvas && length < rule.count; ++i) {
      if (candidates && !candidates[i]) {
        continue;
      }
      accepted[i] = true;
      ++length;
      const int64_t token = token_ids.integer(i);
      if (token != draft_ids.integer(i) || stops.contain(token)) {
        break;
      }
    }
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
