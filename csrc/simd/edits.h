// The edits to one position's logits: the masks, and the table that mark_tokens makes.
#pragma once

#include "contract.h"
#include "tiles.h"

namespace mlx_commit::MLX_COMMIT_ISA {

class TokenEdits {
 public:
  TokenEdits() = default;

  template <typename Call>
  TokenEdits(const Call& call, int64_t position)
      : allowed_(call.allowed.template at<uint32_t>(position)),
        allowed_words_(call.allowed.length),
        suppressed_(call.suppressed.template at<uint32_t>(position)),
        adjusted_ids_(call.adjusted_ids.template at<int32_t>(position)),
        adjusted_count_(adjusted_ids_ && *adjusted_ids_ < INT32_MAX ? call.adjusted_ids.length : 0),
        adjustments_(call.adjustments.template at<float>(position)) {}

  bool has_masks() const { return allowed_ || suppressed_; }
  bool has_adjustments() const { return adjusted_count_; }
  bool is_empty() const { return !has_masks() && !adjusted_count_; }

  // Writes which of these tokens the masks keep, and returns whether that is all of them.
  ALWAYS_INLINE bool kept(int64_t first, int length, uint32_t* words) const {
    const int64_t start = first / kMaskWord;
    const int count = (length + kMaskWord - 1) / kMaskWord;
    const int covered = allowed_ ? min<int64_t>(max<int64_t>(allowed_words_ - start, 0), count) : 0;
    if (covered == count) {
      __builtin_memcpy(words, allowed_ + start, count * sizeof(uint32_t));
      prefetch_next_tile<uint32_t, kTile / kMaskWord, kTile / kMaskWord>(allowed_ + start);
    } else {
      __builtin_memset(words, allowed_ ? 0 : 0xff, count * sizeof(uint32_t));
      for (int i = 0; i < covered; ++i) {
        words[i] = allowed_[start + i];
      }
    }
    for (int i = 0; suppressed_ && i < count; ++i) {
      words[i] &= ~suppressed_[start + i];
    }
    uint32_t all = ~0u;
    for (int i = 0; i < count; ++i) {
      all &= words[i];
    }
    return all == ~0u;
  }

  bool adjusts(int64_t first, int length) const {
    const int64_t entry = entry_from(first);
    return entry < adjusted_count_ && adjusted_ids_[entry] < first + length;
  }

  // Calls visitor(index, a function from its logit to the new one) for each that is adjusted.
  template <typename Visitor>
  ALWAYS_INLINE void visit_adjusted(int64_t first, int length, Visitor visitor) const {
    int64_t previous = -1;
    const int64_t entry = entry_from(first);
    const float* adjustment = adjustments_ + entry * kAdjustment;
    const int32_t *listed = adjusted_ids_ + entry, *end = adjusted_ids_ + adjusted_count_;
    for (; listed < end && *listed < first + length; ++listed, adjustment += kAdjustment) {
      const int64_t id = *listed;
      const float bias = adjustment[0], penalty = adjustment[1], deduction = adjustment[2];
      if (id != previous) {
        visitor(id - first, [=](float logit) {
          const float biased = logit + bias;
          // Without a branch on the sign, which no processor could predict.
          const float scaled[2] = {biased / penalty, biased * penalty};
          return scaled[biased < 0] - deduction;
        });
      }
      previous = id;
    }
    last_entry_ = listed - adjusted_ids_;
  }

  float edited(int64_t id, float logit) const {
    if (has_masks()) {
      uint32_t word;
      kept(id, 1, &word);
      logit = word >> id % kMaskWord & 1 ? logit : -kInfinity;
    }
    visit_adjusted(id, 1, [&](int, auto adjust) { logit = adjust(logit); });
    return logit;
  }

 private:
  // The first entry of the table whose id is at least this one.
  int64_t entry_from(int64_t id) const {
    if ((last_entry_ == 0 || adjusted_ids_[last_entry_ - 1] < id) &&
        (last_entry_ == adjusted_count_ || adjusted_ids_[last_entry_] >= id)) {
      return last_entry_;
    }
    // Without branches, which scattered ids would make unpredictable.
    int64_t low = 0, count = adjusted_count_;
    for (; count > 1; count -= count / 2) {
      low += adjusted_ids_[low + count / 2 - 1] < id ? count / 2 : 0;
    }
    return last_entry_ = low + (count && adjusted_ids_[low] < id);
  }

  const uint32_t* allowed_ = nullptr;
  int64_t allowed_words_ = 0;
  const uint32_t* suppressed_ = nullptr;
  const int32_t* adjusted_ids_ = nullptr;
  int64_t adjusted_count_ = 0;
  const float* adjustments_ = nullptr;
  // Tiles are mostly read in order, so a search often ends where the last one did.
  mutable int64_t last_entry_ = 0;
};

}  // namespace mlx_commit::MLX_COMMIT_ISA
