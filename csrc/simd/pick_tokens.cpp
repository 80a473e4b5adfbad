// The tokens of a sparse expected embedding, nearly in the order of their ids.
#include "softmax.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

// The tokens whose weights are added up together, so that only those near a pick are walked.
constexpr int kSpan = 32;

struct Span {
  float light;  // the sum of the weights that are not heavy
  bool has_heavy;
};

ALWAYS_INLINE Span span_at(const float* weights, float heavy) {
  Floats light = {}, highest = {};
  for (int i = 0; i < kSpan; i += kLanes) {
    const Floats weight = load_floats(weights + i);
    light += zero_unless(weight < heavy, weight);
    highest = max(highest, weight);
  }
  return {reduce_sum(light), any(highest >= heavy)};
}

float light_mass(const float* weights, int length, float heavy) {
  Floats sums[kSpan / kLanes] = {}, total = {};
  for (int i = 0; i < length; i += kSpan) {
    for (int part = 0; part < kSpan / kLanes; ++part) {
      const Floats weight = load_floats(weights + i + part * kLanes);
      sums[part] += zero_unless(weight < heavy, weight);
    }
  }
  for (const Floats sum : sums) {
    total += sum;
  }
  return reduce_sum(total);
}

struct Picks {
  int32_t* ids;
  float* weights;
  int64_t slots;
  int count = 0;

  // Without a branch on `wanted`, which no processor could predict.
  void add_if(bool wanted, int32_t id, float weight) {
    if (count < slots) {
      ids[count] = id;
      weights[count] = weight;
      count += wanted;
    }
  }
};

// `share` is the probability that the softmax's whole mass stands for.
void pick(Softmax& softmax, const TileSummaries& tiles, int resolution, double share,
          Picks& picks) {
  const double unit = share / softmax.mass;
  const float heavy = min<double>(1 / (unit * resolution), FLT_MAX);
  const auto has_heavy = [&](int tile) {
    return softmax.weigher.weight(tiles.highs[tile]) >= heavy;
  };
  alignas(64) float weights[kTile];

  // From here on, a tile's mass is that of its light tokens.
  double tail = 0;
  for (int tile = 0; tile < softmax.logits.tiles(); ++tile) {
    if (tiles.masses[tile] >= heavy / 2 && has_heavy(tile)) {
      tiles.masses[tile] = light_mass(weights, softmax.weigh(tile, weights), heavy);
    } else {
      tiles.highs[tile] = -kInfinity;
    }
    tail += tiles.masses[tile];
  }

  int64_t points = __builtin_ceil(min(tail * unit, share) * resolution);
  const double spacing = points ? tail / points : 0;
  double next_point = points ? spacing / 2 : kInfinity;
  // Picks among a vector's tokens, and moves `before` past their light mass.
  const auto walk = [&](const float* own, int32_t first_id, double& before) {
    const Floats x = load_floats(own);
    for (int lane = 0; any(x >= heavy) && lane < kLanes; ++lane) {
      picks.add_if(own[lane] >= heavy, first_id + lane, own[lane] * unit);
    }
    const Floats light = zero_unless(x < heavy, x);
    double through = before;
    before += reduce_sum(light);
    for (int lane = 0; before > next_point && lane < kLanes; ++lane) {
      for (through += light[lane]; through > next_point && light[lane] > 0;) {
        picks.add_if(true, first_id + lane, spacing * unit);
        next_point = --points ? next_point + spacing : kInfinity;
      }
    }
  };

  double before_tile = 0;
  for (int tile = 0; tile < softmax.logits.tiles(); before_tile += tiles.masses[tile++]) {
    if (tiles.highs[tile] == -kInfinity && before_tile + tiles.masses[tile] <= next_point) {
      continue;
    }
    const int length = softmax.weigh(tile, weights);
    double before_span = before_tile;
    for (int first = 0; first < length; first += kSpan) {
      const Span span = span_at(weights + first, heavy);
      double before = before_span;
      before_span += span.light;
      for (int i = first; i < first + kSpan && (span.has_heavy || before_span > next_point);
           i += kLanes) {
        walk(weights + i, tile * kTile + i, before);
      }
    }
  }
}

}  // namespace

void pick_tokens(const PickTokensCall& call) {
  for (int64_t position = call.begin; position < call.end; ++position) {
    Picks picks{call.ids.at<int32_t>(position), call.weights.at<float>(position), call.ids.length};
    float share = 1;
    call.share.apply_to(share, position);
    if (share != 0) {
      Softmax softmax = Softmax::of(call, position);
      const TileSummaries tiles(softmax, call.scratch);
      if (softmax.is_usable() && share > 0) {
        pick(softmax, tiles, call.settings(position).resolution, share, picks);
      } else {
        picks.add_if(true, 0, kNan);
      }
    }
    *call.counts.at<int32_t>(position) = picks.count;
    __builtin_memset(picks.ids + picks.count, 0xff, (picks.slots - picks.count) * sizeof(int32_t));
    __builtin_memset(picks.weights + picks.count, 0, (picks.slots - picks.count) * sizeof(float));
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
