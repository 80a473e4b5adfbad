// One position's logits, tile by tile, with its edits applied.
#pragma once

#include "edits.h"
#include "elementary.h"

namespace mlx_commit::MLX_COMMIT_ISA {

// Where the nth vector of a strided array lies, counting along all axes but the last.
inline const char* vector_at(const Tensor& tensor, int64_t n) {
  int64_t offset = 0;
  for (int axis = tensor.ndim - 2; axis >= 0; n /= tensor.shape[axis--]) {
    offset += n % tensor.shape[axis] * tensor.strides[axis];
  }
  return static_cast<const char*>(tensor.data) + offset * kTypeBytes[static_cast<int>(tensor.type)];
}

class Logits {
 public:
  Logits(const Tensor& logits, int64_t position, const TokenEdits& edits, float softcap)
      : data_(vector_at(logits, position)),
        type_(logits.type),
        vocab_(columns(logits)),
        stride_(logits.strides[logits.ndim - 1]),
        edits_(edits),
        first_cap_(edits.has_adjustments() ? softcap : 0) {}

  // The softcap, if it is applied as the logits are read, as it must be before an adjustment.
  float first_cap() const { return first_cap_; }
  bool is_edited() const { return !edits_.is_empty(); }

  int64_t vocab() const { return vocab_; }
  int tiles() const { return (vocab_ + kTile - 1) / kTile; }

  // The logits in place, or null unless they are contiguous and unedited bfloat16.
  const Bfloat* plain_bfloats() const {
    const bool is_plain = type_ == Type::kBfloat16 && stride_ == 1 && edits_.is_empty();
    return is_plain ? static_cast<const Bfloat*>(data_) : nullptr;
  }

  // An id outside the vocabulary has no probability.
  float at(int64_t id) const {
    if (id < 0 || id >= vocab_) {
      return -kInfinity;
    }
    return edits_.edited(id, first_cap_ ? capped(splat(raw(id)))[0] : raw(id));
  }

  // Lists `count` neighbours from the middle of every `step` logits, and returns the list's end.
  float* sample(int64_t step, int count, float* end) const {
    constexpr int kStepsAhead = 16;
    return typed(data_, type_, [&, is_plain = edits_.is_empty()](const auto* data) {
      for (int64_t first = step / 2; first < vocab_; first += step) {
        __builtin_prefetch(data + min(first + kStepsAhead * step, vocab_ - 1) * stride_);
        for (int64_t id = first; id < min(first + count, vocab_); ++id) {
          *end++ = is_plain ? to_float(data[id * stride_]) : at(id);
        }
      }
      return end;
    });
  }

  float raw(int64_t id) const {
    return typed(data_, type_, [&](const auto* data) { return to_float(data[id * stride_]); });
  }

  // Calls visitor(values, length) on a tile, whose length is a multiple of kBlock.
  template <typename Visitor>
  ALWAYS_INLINE auto visit(int tile, Visitor visitor) const {
    alignas(64) float buffer[kTile];
    const Tile found = read(tile, buffer);
    return typed(found.values, found.type,
                 [&](const auto* values) { return visitor(values, found.length); });
  }

  // An edited tile without a copy: calls visitor(values in place, a mask of those that no edit
  // touches, the adjusted ones). Returns false if the tile is not edited, or not whole.
  template <typename Visitor>
  ALWAYS_INLINE bool visit_parts(int tile, Visitor visitor) const {
    const int64_t first = int64_t{tile} * kTile;
    if (edits_.is_empty() || first_cap_ || stride_ != 1 || first + kTile > vocab_) {
      return false;
    }
    uint32_t untouched[kTile / kMaskWord];
    const bool keeps_all = edits_.kept(first, kTile, untouched);
    return typed(data_, type_, [&](const auto* data) {
      Picked adjusted;
      float* end = adjusted.values;
      edits_.visit_adjusted(first, kTile, [&](uint32_t i, auto adjust) {
        const uint32_t bit = 1u << i % kMaskWord, word = untouched[i / kMaskWord];
        const float choices[2] = {-kInfinity, to_float(data[first + i])};
        *end++ = adjust(choices[(word & bit) != 0]);
        untouched[i / kMaskWord] = word & ~bit;
      });
      adjusted.length = end - adjusted.values;
      adjusted.pad();
      return (adjusted.length || !keeps_all) && visitor(data + first, untouched, adjusted);
    });
  }

 private:
  struct Tile {
    const void* values;
    Type type;
    int length;
  };

  template <typename Function>
  ALWAYS_INLINE static auto typed(const void* data, Type type, Function function)
      -> decltype(function(static_cast<const float*>(nullptr))) {
    return type == Type::kBfloat16  ? function(static_cast<const Bfloat*>(data))
           : type == Type::kFloat16 ? function(static_cast<const Half*>(data))
                                    : function(static_cast<const float*>(data));
  }

  ALWAYS_INLINE Floats capped(Floats x) const {
    const Ints is_barred = x == -kInfinity;
    const Floats level = any_tanh(zero_unless(~is_barred, x) * (1 / first_cap_));
    return is_barred ? x : level * static_cast<float>(first_cap_ * kTanhUnit);
  }

  // In place if it can be. A mask needs a copy, and anything else a padded copy in float32.
  __attribute__((noinline)) Tile read(int tile, float* buffer) const {
    const int64_t first = int64_t{tile} * kTile;
    const int length = min<int64_t>(kTile, vocab_ - first);
    uint32_t kept[kTile / kMaskWord];
    const bool is_masked = edits_.has_masks() && !edits_.kept(first, length, kept);
    return typed(data_, type_, [&]<typename T>(const T* data) -> Tile {
      const T* values = data + first * stride_;
      const int whole = stride_ == 1 ? length / kBlock * kBlock : 0;
      const bool keeps_type = whole == length && !first_cap_ && !edits_.adjusts(first, length);
      if (keeps_type && !is_masked) {
        return {values, type_, length};
      }
      alignas(64) T spare[kTile];
      T* masked = keeps_type ? reinterpret_cast<T*>(buffer) : spare;
      if (is_masked) {
        copy_masked(values, whole, kept, masked);
      }
      if (keeps_type) {
        return {buffer, type_, length};
      }
      copy_as_floats(is_masked ? masked : values, whole, buffer);
      for (int i = whole; i < length; ++i) {
        const bool is_kept = !is_masked || kept[i / kMaskWord] >> i % kMaskWord & 1;
        buffer[i] = is_kept ? to_float(values[i * stride_]) : -kInfinity;
      }
      int padded = length;
      for (; padded % kBlock; ++padded) {
        buffer[padded] = -kInfinity;
      }
      for (int i = 0; first_cap_ && i < padded; i += kLanes) {
        store(buffer + i, capped(load_floats(buffer + i)));
      }
      edits_.visit_adjusted(first, length,
                            [buffer](int i, auto adjust) { buffer[i] = adjust(buffer[i]); });
      return {buffer, Type::kFloat32, padded};
    });
  }

  const void* data_;
  Type type_;
  int64_t vocab_, stride_;
  TokenEdits edits_;
  float first_cap_;
};

}  // namespace mlx_commit::MLX_COMMIT_ISA
