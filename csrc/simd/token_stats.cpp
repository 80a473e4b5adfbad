#include "softmax.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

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
int choose(const float* weights, int count, int stride, Random& random) {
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
int draw_within(const Softmax& softmax, int tile, Random& random) {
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

int64_t greedy_id(const Softmax& softmax) {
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

float second_highest(const Softmax& softmax) {
  const int greedy = greedy_id(softmax) % kTile;
  float others[kTile];
  return softmax.logits.visit(softmax.peak_tile, [&](const auto* values, int length) {
    for (int i = 0; i < length; i += kLanes) {
      store(others + i, load_floats(values + i));
    }
    others[greedy] = -kInfinity;
    return max(range_of(others, length).high, softmax.peak_of_other_tiles);
  });
}

template <typename T>
void write_probabilities(const Softmax& softmax, T* row) {
  const bool usable = softmax.is_usable();
  const Floats mass = splat(softmax.mass);
  for (int tile = 0; tile < softmax.logits.tiles(); ++tile) {
    T* destination = row + int64_t{tile} * kTile;
    const int wanted = min<int64_t>(kTile, row + softmax.logits.vocab() - destination);
    T padded[kTile];
    softmax.logits.visit(tile, [&](const auto* values, int length) {
      T* to = wanted == length ? destination : padded;
      softmax.weigher.with_function([&](auto weigh) {
        for (int i = 0; i < length; i += kLanes) {
          store_probabilities(to + i,
                              usable ? weigh(load_floats(values + i)).weight / mass : splat(kNan));
        }
      });
      if (to == padded) {
        __builtin_memcpy(destination, padded, wanted * sizeof(T));
      }
    });
  }
}

}  // namespace

void token_stats(const TokenStatsCall& call) {
  for (int64_t position = call.begin; position < call.end; ++position) {
    Softmax softmax = Softmax::of(call, position);
    const bool draws = call.keys && !call.token_ids && softmax.temperature > 0;
    Random random;
    if (draws) {
      random = Random(load<uint64_t>(call.keys.at<uint32_t>(position)),
                      call.settings(position).first_position + position % call.keys.run);
    }

    // Each tile takes over with its share of the mass so far, which leaves one chosen by its mass.
    int drawn_tile = 0;
    softmax.scan([&](int tile, double tile_mass) {
      if (draws && random.uniform() * softmax.mass < tile_mass) {
        drawn_tile = tile;
      }
    });

    const int64_t greedy = greedy_id(softmax);
    int64_t sampled = call.token_ids ? call.token_ids[position].integer() : greedy;
    if (draws && softmax.is_usable()) {
      const int index = draw_within(softmax, drawn_tile, random);
      sampled = index < 0 ? greedy : int64_t{drawn_tile} * kTile + index;
    }
    const bool exists = sampled >= 0 && sampled < softmax.logits.vocab();
    const double weight = exists ? softmax.weigher.weight(softmax.logits.at(sampled)) : 0;
    const double mass = softmax.is_usable() ? softmax.mass : kNan;
    const double log_mass = __builtin_log(mass / kExpUnit);

    *call.sampled_ids.at<int32_t>(position) = sampled;
    *call.sampled_confidence.at<float>(position) = weight / mass;
    *call.greedy_ids.at<int32_t>(position) = greedy;
    *call.greedy_confidence.at<float>(position) = kExpUnit / mass;
    *call.entropy.at<float>(position) = max(0.0, log_mass - softmax.moment / mass);
    *call.log_normalizer.at<float>(position) =
        softmax.weigher.peak_level() * softmax.weigher.nats_per_level() + log_mass;
    *call.peak.at<float>(position) = softmax.peak;
  }
}

void token_probabilities(const TokenProbabilitiesCall& call) {
  const Operand& output = call.probabilities;
  for (int64_t position = call.begin; position < call.end; ++position) {
    Softmax softmax = Softmax::of(call, position);
    softmax.scan();
    if (output.tensor.type == Type::kBfloat16) {
      write_probabilities(softmax, output.at<Bfloat>(position));
    } else if (output.tensor.type == Type::kFloat16) {
      write_probabilities(softmax, output.at<Half>(position));
    } else {
      write_probabilities(softmax, output.at<float>(position));
    }
  }
}

void top_two_margin(const TopTwoMarginCall& call) {
  for (int64_t position = call.begin; position < call.end; ++position) {
    Softmax softmax = Softmax::of(call, position);
    softmax.scan();
    *call.margin.at<float>(position) =
        softmax.is_usable()
            ? max(kExpUnit - softmax.weigher.weight(second_highest(softmax)), 0.0f) / softmax.mass
            : kNan;
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
