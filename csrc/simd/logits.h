// One position's logits, tile by tile, with its edits applied.
#pragma once

#include "edits.h"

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
  Logits(const Tensor& logits, int64_t position, const TokenEdits& edits)
      : data_(vector_at(logits, position)),
        type_(logits.type),
        vocab_(columns(logits)),
        stride_(logits.strides[logits.ndim - 1]),
        edits_(edits) {}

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
    return edits_.edited(id, typed([&](const auto* data) { return to_float(data[id * stride_]); }));
  }

  // Calls visitor(values, length) on a tile: in place if it can, or else on a copy in float32 that
  // is padded with -inf.
  template <typename Visitor>
  ALWAYS_INLINE auto visit(int tile, Visitor visitor) const {
    const int64_t first = int64_t{tile} * kTile;
    const int length = min<int64_t>(kTile, vocab_ - first);
    uint32_t kept[kTile / kMaskWord];
    const bool is_masked = edits_.has_masks() && !edits_.kept(first, length, kept);
    if (stride_ == 1 && length % kBlock == 0 && !is_masked && !edits_.adjusts(first, length)) {
      return typed([&](const auto* data) { return visitor(data + first, length); });
    }
    alignas(64) float staged[kTile];
    return visitor(static_cast<const float*>(staged),
                   stage(first, length, is_masked ? kept : nullptr, staged));
  }

 private:
  template <typename Function>
  ALWAYS_INLINE auto typed(Function function) const
      -> decltype(function(static_cast<const float*>(nullptr))) {
    return type_ == Type::kBfloat16  ? function(static_cast<const Bfloat*>(data_))
           : type_ == Type::kFloat16 ? function(static_cast<const Half*>(data_))
                                     : function(static_cast<const float*>(data_));
  }

  __attribute__((noinline)) int stage(int64_t first, int length, const uint32_t* kept,
                                      float* staged) const {
    const bool is_dense = stride_ == 1;
    typed([&](const auto* data) {
      int i = 0;
      for (; is_dense && i + kMaskWord <= length; i += kMaskWord) {
        const uint32_t word = kept ? kept[i / kMaskWord] : ~0u;
        for (int part = 0; part < kMaskWord; part += kLanes) {
          prefetch_next_tile(data + first + i + part / (2 * kLanes) * 2 * kLanes);
          const Floats x = load_floats(data + first + i + part);
          store(staged + i + part, bits_as_lanes(word, part) ? x : splat(-kInfinity));
        }
      }
      for (; i < length; ++i) {
        const bool is_kept = !kept || kept[i / kMaskWord] >> i % kMaskWord & 1;
        staged[i] = is_kept ? to_float(data[(first + i) * stride_]) : -kInfinity;
      }
    });
    edits_.adjust(first, length, staged);
    for (; length % kBlock; ++length) {
      staged[length] = -kInfinity;
    }
    return length;
  }

  const void* data_;
  Type type_;
  int64_t vocab_, stride_;
  TokenEdits edits_;
};

}  // namespace mlx_commit::MLX_COMMIT_ISA
