#include "kernels.h"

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

}  // namespace

void accept_threshold(const Task& task) {
  const auto rule = settings_of<Acceptance>(task);
  const float lowest =
      rule.strict ? __builtin_nextafterf(rule.threshold, kInfinity) : rule.threshold;
  const int64_t canvas = columns(task.inputs[0]);
  float buffer[Values::kChunk];
  for (int64_t row = task.begin; row < task.end; ++row) {
    const Values scores(task.inputs[0], row);
    const uint8_t* candidates = row_of<uint8_t>(task.inputs[1], row);
    uint8_t* accepted = row_of<uint8_t>(task.outputs[0], row);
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
    for (int64_t i = 0; !found && i < canvas; ++i) {
      best = !candidates || candidates[i] ? min(best, sort_key(scores.real(i), false, i)) : best;
    }
    if (best != UINT64_MAX) {
      accepted[static_cast<uint32_t>(best)] = 1;
    }
  }
}

void accept_ranked(const Task& task) {
  const auto rule = settings_of<Acceptance>(task);
  const int64_t canvas = columns(task.inputs[0]);
  uint64_t* keys = static_cast<uint64_t*>(task.scratch);
  for (int64_t row = task.begin; row < task.end; ++row) {
    const Values scores(task.inputs[0], row);
    const bool* candidates = row_of<bool>(task.inputs[1], row);
    bool* accepted = row_of<bool>(task.outputs[0], row);
    __builtin_memset(accepted, 0, canvas);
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

void accept_draft(const Task& task) {
  const auto rule = settings_of<Acceptance>(task);
  const StopIds stops(task.inputs[2], rule.stop_count);
  const int64_t canvas = columns(task.inputs[0]);
  for (int64_t row = task.begin; row < task.end; ++row) {
    const Values token_ids(task.inputs[0], row), draft_ids(task.inputs[1], row);
    const bool* candidates = row_of<bool>(task.inputs[3], row);
    bool* accepted = row_of<bool>(task.outputs[0], row);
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
