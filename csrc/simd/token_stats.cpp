#include "draws.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

float second_highest(const Softmax& softmax) {
  const int greedy = first_peak(softmax) % kTile;
  float others[kTile];
  return softmax.logits.visit(softmax.peak_tile, [&](const auto* values, int length) {
    for (int i = 0; i < length; i += kLanes) {
      store(others + i, load_floats(values + i));
    }
    others[greedy] = -kInfinity;
    return max(range_of(others, length).high, softmax.peak_of_other_tiles);
  });
}

}  // namespace

void token_stats(const TokenStatsCall& call) {
  for (int64_t position = call.begin; position < call.end; ++position) {
    Softmax softmax = Softmax::of(call, position);
    const TileSummaries tiles(softmax, call.scratch);
    const int64_t greedy = greedy_id(softmax);
    int64_t sampled = call.token_ids ? call.token_ids[position].integer() : greedy;
    if (call.keys && !call.token_ids && softmax.temperature > 0 && softmax.is_usable()) {
      Random random = random_for(call, position, call.settings(position).first_position);
      sampled = draw_token(softmax, tiles.masses, random);
    }
    const double weight = softmax.weigher.weight(softmax.logits.at(sampled));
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
