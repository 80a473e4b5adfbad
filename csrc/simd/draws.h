// Choosing a token from a softmax that has been scanned.
#pragma once

#include "softmax.h"

namespace mlx_commit::MLX_COMMIT_ISA {

// SplitMix64, seeded by a key and a position, so that no position's draw depends on another's.
class Random {
 public:
  Random(uint64_t key, int64_t position)
      : state_(mix(mix(key + kIncrement) + position * kIncrement)) {}

  // In [0, 1), with 53 bits.
  double uniform() {
    skip(1);
    return ahead(-1);
  }

  // What uniform() would give after skip(count).
  double ahead(int64_t count) const {
    return static_cast<int64_t>(mix(state_ + (count + 1) * kIncrement) >> 11) * 0x1p-53;
  }

  void skip(int64_t count) { state_ += count * kIncrement; }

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

// Of the logits that the softcap has made equal to the peak, the highest.
inline int64_t highest_before_cap(const Softmax& softmax) {
  const Logits& logits = softmax.logits;
  int64_t best = -1;
  for (int64_t tile = softmax.peak_tile; tile < logits.tiles(); ++tile) {
    logits.visit(tile, [&](const auto* values, int length) {
      for (int i = 0; i < length; i += kLanes) {
        const Ints ties = load_floats(values + i) == softmax.peak;
        for (int lane = 0; any(ties) && lane < kLanes; ++lane) {
          const int64_t id = tile * kTile + i + lane;
          best = ties[lane] && (best < 0 || logits.raw(id) > logits.raw(best)) ? id : best;
        }
      }
    });
    if (softmax.peak_of_other_tiles < softmax.peak) {
      break;
    }
  }
  return best;
}

// The first token that has the peak, or the first NaN, as with argmax.
inline int64_t first_peak(const Softmax& softmax) {
  const int index = softmax.logits.visit(softmax.peak_tile, [&](const auto* values, int length) {
    const auto matches = [&](auto x) { return (x == softmax.peak) | (x != x); };
    int i = 0;
    while (i < length && !any(matches(load_floats(values + i)))) {
      i += kLanes;
    }
    while (i < length && !matches(to_float(values[i]))) {
      ++i;
    }
    return i;
  });
  // An unusable position may have no such token.
  return min(int64_t{softmax.peak_tile} * kTile + index, softmax.logits.vocab() - 1);
}

inline int64_t greedy_id(const Softmax& softmax) {
  const bool is_capped = softmax.logits.first_cap() && softmax.is_usable();
  return is_capped ? highest_before_cap(softmax) : first_peak(softmax);
}

// A draw from a usable softmax. The tiles race: the greatest mass / time wins, where the times are
// exponential. So mass_of(tile) is asked only of those whose bound on it gives them a chance.
template <typename Mass>
int64_t draw_token(const Softmax& softmax, const float* bounds, Mass mass_of, Random& random) {
  const int tiles = softmax.logits.tiles();
  int favourite = 0;
  double highest = 0;
  // A time is no shorter than the uniform number that it is made from.
  for (int tile = 0; tile < tiles; ++tile) {
    if (bounds[tile] > highest * random.ahead(tile)) {
      favourite = tile;
      highest = bounds[tile] / random.ahead(tile);
    }
  }
  const auto speed_of = [&](int tile) {
    return mass_of(tile) / -__builtin_log1p(-random.ahead(tile));
  };
  int winner = favourite;
  double fastest = speed_of(favourite);
  for (int tile = 0; tile < tiles; ++tile) {
    if (tile != favourite && bounds[tile] > fastest * random.ahead(tile)) {
      const double speed = speed_of(tile);
      winner = speed > fastest ? tile : winner;
      fastest = max(speed, fastest);
    }
  }
  random.skip(tiles);
  const int index = draw_within(softmax, winner, random);
  return index < 0 ? greedy_id(softmax) : int64_t{winner} * kTile + index;
}

inline int64_t draw_token(const Softmax& softmax, const float* masses, Random& random) {
  return draw_token(softmax, masses, [=](int tile) { return masses[tile]; }, random);
}

template <typename Call>
Random random_for(const Call& call, int64_t position, int64_t first_position = 0) {
  return {load<uint64_t>(call.keys.template at<uint32_t>(position)),
          first_position + position % call.keys.run};
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
