// One position's logits, tile by tile, with suppression and the repetition penalty applied.
#pragma once

#include "values.h"

namespace mlx_commit::MLX_COMMIT_ISA {

// A tile stays in the first-level cache between its passes, and is short enough to sum in float32.
constexpr int kTile = 2048;
// A tile's length is a multiple of this: the four vectors of a step at the widest.
constexpr int kBlock = 64;

// The row of an input that has one for each equal run of positions, and the place within the run.
struct Run {
  int64_t row, offset;

  Run(const Tensor& rows, const Tensor& logits, int64_t position) {
    const int64_t length = logits.size / columns(logits) / rows.shape[0];
    row = position / length;
    offset = position % length;
  }
};

class Logits {
 public:
  // From the inputs that all softmax kernels start with: logits, temperature and marks.
  Logits(const Task& task, int64_t position) : penalty_(settings_of<Scoring>(task).penalty) {
    const Tensor &logits = task.inputs[0], &marks = task.inputs[2];
    type_ = logits.type;
    vocab_ = columns(logits);
    stride_ = logits.strides[logits.ndim - 1];
    int64_t offset = 0;
    for (int64_t axis = logits.ndim - 2, rest = position; axis >= 0; rest /= logits.shape[axis--]) {
      offset += rest % logits.shape[axis] * logits.strides[axis];
    }
    data_ = static_cast<const char*>(logits.data) + offset * kTypeBytes[static_cast<int>(type_)];
    marks_ = marks.data ? row_of<uint32_t>(marks, Run(marks, logits, position).row) : nullptr;
  }

  int64_t vocab() const { return vocab_; }
  int tiles() const { return (vocab_ + kTile - 1) / kTile; }

  // The logits in place, or null unless they are contiguous and unedited bfloat16.
  const Bfloat* plain_bfloats() const {
    const bool is_plain = type_ == Type::kBfloat16 && stride_ == 1 && !marks_;
    return is_plain ? static_cast<const Bfloat*>(data_) : nullptr;
  }

  float at(int64_t id) const {
    const float logit = typed([&](const auto* data) { return to_float(data[id * stride_]); });
    return marks_ ? edited(logit, marks_[id / kMarksPerWord] >> id % kMarksPerWord * 2) : logit;
  }

  // Calls visitor(values, length) on a tile: in place if it can, or else on a copy in float32 that
  // is padded with -inf.
  template <typename Visitor>
  ALWAYS_INLINE auto visit(int tile, Visitor visitor) const {
    const int64_t first = int64_t{tile} * kTile;
    const int length = min<int64_t>(kTile, vocab_ - first);
    if (stride_ == 1 && length % kBlock == 0 && !is_marked(first, length)) {
      return typed([&](const auto* data) { return visitor(data + first, length); });
    }
    alignas(64) float staged[kTile];
    return visitor(static_cast<const float*>(staged), stage(first, length, staged));
  }

 private:
  template <typename Function>
  ALWAYS_INLINE auto typed(Function function) const
      -> decltype(function(static_cast<const float*>(nullptr))) {
    return type_ == Type::kBfloat16  ? function(static_cast<const Bfloat*>(data_))
           : type_ == Type::kFloat16 ? function(static_cast<const Half*>(data_))
                                     : function(static_cast<const float*>(data_));
  }

  float edited(float logit, uint32_t mark) const {
    if (mark & kSuppressed) {
      return -kInfinity;
    }
    return !(mark & kRepeated) ? logit : logit < 0 ? logit * penalty_ : logit / penalty_;
  }

  bool is_marked(int64_t first, int length) const {
    uint32_t seen = 0;
    for (int word = 0; marks_ && word < length / kMarksPerWord; ++word) {
      seen |= marks_[first / kMarksPerWord + word];
    }
    return seen;
  }

  int stage(int64_t first, int length, float* staged) const {
    typed([&](const auto* data) {
      int i = 0;
      for (; stride_ == 1 && i + kLanes <= length; i += kLanes) {
        store(staged + i, load_floats(data + first + i));
      }
      for (; i < length; ++i) {
        staged[i] = to_float(data[(first + i) * stride_]);
      }
    });
    for (int start = 0; marks_ && start < length; start += kMarksPerWord) {
      uint32_t word = marks_[(first + start) / kMarksPerWord];
      for (int i = start; word; ++i, word >>= 2) {
        staged[i] = edited(staged[i], word);
      }
    }
    for (; length % kBlock; ++length) {
      staged[length] = -kInfinity;
    }
    return length;
  }

  const void* data_;
  Type type_;
  int64_t vocab_, stride_;
  const uint32_t* marks_;
  float penalty_;
};

// Fetches two vectors' worth of the next tile, while the arithmetic of this one hides the wait.
template <typename T>
ALWAYS_INLINE void prefetch_next_tile(const T* values) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(values) + kTile * sizeof(T);
  for (unsigned line = 0; line < 2 * kLanes * sizeof(T); line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
  }
}

// Appends a tile's logits from floor to ceiling, in any order. It may write a vector past the end.
template <typename T>
__attribute__((noinline)) float* append_between(const T* values, int length, float floor,
                                                float ceiling, float* end) {
  for (int i = 0; i < length; i += 2 * kLanes) {
    prefetch_next_tile(values + i);
    const Pair x = load_unordered(values + i);
    end = append_between(x.first, splat(floor), splat(ceiling), end);
    end = append_between(x.second, splat(floor), splat(ceiling), end);
  }
  return end;
}

// A tile's logits from floor to ceiling, followed by two vectors of -inf.
struct Picked {
  alignas(64) float values[kTile + kBlock];
  int length;

  template <typename T>
  Picked(const T* tile, int tile_length, float floor, float ceiling) {
    length = append_between(tile, tile_length, floor, ceiling, values) - values;
    store(values + length, splat(-kInfinity));
    store(values + length + kLanes, splat(-kInfinity));
  }
};

struct Range {
  float low, high;  // at least one of them is NaN if any value is
};

// Compares the values' bits as integers, which takes 16-bit floats two to a lane, and which, unlike
// a float maximum, cannot lose a NaN.
template <typename Signed, typename Unsigned, typename T>
ALWAYS_INLINE Range range_as(const T* values, int length, bool prefetches) {
  constexpr int kCount = sizeof(Floats) / sizeof(T);
  using Signeds = Vector<Signed, kCount>;
  using Unsigneds = Vector<Unsigned, kCount>;
  Signeds signed_max = ~Signeds{};  // Only its sign matters if no value is positive.
  Unsigneds unsigned_max = {};
  for (int i = 0; i < length; i += 2 * kCount) {
    for (int ahead = 0; prefetches && ahead < 2 * kCount; ahead += 2 * kLanes) {
      prefetch_next_tile(values + i + ahead);
    }
    const auto a = load<Unsigneds>(values + i), b = load<Unsigneds>(values + i + kCount);
    signed_max = max(signed_max, max(bit_cast<Signeds>(a), bit_cast<Signeds>(b)));
    unsigned_max = max(unsigned_max, max(a, b));
  }
  const Signed most_positive = reduce_max(signed_max);
  const Signed most_negative = reduce_max(unsigned_max);

  // With only one sign present, the other end of the range is the value nearest to zero.
  Signed nearest_zero = 0;
  if (most_positive < 0 || most_negative >= 0) {
    Unsigneds unsigned_min = unsigned_max;
    for (int i = 0; i < length; i += 2 * kCount) {
      unsigned_min =
          min(unsigned_min, min(load<Unsigneds>(values + i), load<Unsigneds>(values + i + kCount)));
    }
    nearest_zero = reduce_min(unsigned_min);
  }
  return {to_float(bit_cast<T>(most_negative < 0 ? most_negative : nearest_zero)),
          to_float(bit_cast<T>(most_positive >= 0 ? most_positive : nearest_zero))};
}

template <typename T>
ALWAYS_INLINE Range range_of(const T* values, int length, bool prefetches = false) {
  if constexpr (sizeof(T) == 2) {
    return range_as<int16_t, uint16_t>(values, length, prefetches);
  } else {
    return range_as<int32_t, uint32_t>(values, length, prefetches);
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
