// Choosing a token from a softmax that has been scanned.
#pragma once

#include "softmax.h"

namespace mlx_commit::MLX_COMMIT_ISA {

// SplitMix64, seeded by a key and a position, so that no position's draw depends on another's.
class Random {
 public:
  Random() = default;
  Random(uint64_t key, int64_t position)
      : state_(mix(mix(key + kIncrement) + position * kIncrement)) {}

  // In [0, 1), with 53 bits.
  double uniform() { return static_cast<int64_t>(mix(state_ += kIncrement) >> 11) * 0x1p-53; }

 private:
  static constexpr uint64_t kIncrement = 0x9e3779b97f4a7c15;

  static uint64_t mix(uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  uint64_t state_ = 0;
};

// An index in proportion to its weight, or -1 if all are 0.
inline int choose(const float* weights, int count, int stride, Random& random) {
  double total = 0;
  for (int i = 0; i < count; ++i) {
    total += weights[i * stride];
  }
  const double target = random.uniform() * total;
  double below = 0;
  for (int i = 0; i < count; ++i) {
    below += weights[i * stride];
    if (below > target) {
      return i;
    }
  }
  return -1;
}

// Lays a tile's weights out in columns, then chooses a column and a token within it.
inline int draw_within(const Softmax& softmax, int tile, Random& random) {
  float weights[kTile], column_masses[kBlock] = {};
  return softmax.logits.visit(tile, [&](const auto* values, int length) {
    softmax.weigher.with_function([&](auto weigh) {
      for (int i = 0; i < length; i += kLanes) {
        const Floats weight = weigh(load_floats(values + i)).weight;
        store(weights + i, weight);
        store(column_masses + i % kBlock, load_floats(column_masses + i % kBlock) + weight);
      }
    });
    const int column = choose(column_masses, kBlock, 1, random);
    return column < 0 ? -1
                      : column + kBlock * choose(weights + column, length / kBlock, kBlock, random);
  });
}

inline int64_t greedy_id(const Softmax& softmax) {
  const int index = softmax.logits.visit(softmax.peak_tile, [&](const auto* values, int length) {
    int i = 0;
    while (i < length && !any(load_floats(values + i) == softmax.peak)) {
      i += kLanes;
    }
    while (i < length && to_float(values[i]) != softmax.peak) {
      ++i;
    }
    return i;
  });
  // An unusable position may have no such token.
  return min(int64_t{softmax.peak_tile} * kTile + index, softmax.logits.vocab() - 1);
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
