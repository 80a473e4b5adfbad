// What token_logprobs and its backward pass share.

#include "softmax.h"

MC_FUNCTION bool is_ignored(Optional<Long> ignore_index, Long token) {
  return ignore_index.given && token == ignore_index.values[0];
}

// The mass of every token but the best, whose own weight would round a small one away.
template <typename R>
MC_FUNCTION float rival_mass(R row, Tiles tiles, Softmax softmax, int lane) {
  const int best_tile = first_tile_with(tiles, lane, softmax.peak);
  const int start = best_tile * kTile;
  float x[kPerLane];
  load_logits(row, start, lane, x);
  const int best = first_token_with(x, start, lane, softmax.peak);
  to_gaps(softmax.curve, x);
  float mass = 0;
  MC_UNROLL
  for (int i = 0; i < kPerLane; ++i) {
    mass += token_at(start, lane, i) == best ? 0.0f : weight_of(x[i]);
  }
  for (int tile = lane; tile < tiles.count; tile += kLanes) {
    mass += tile == best_tile ? 0.0f : tile_mass(tiles, softmax.curve, tile);
  }
  mass = lanes_sum(mass);
  return softmax.usable ? mass : not_a_number();
}

// 1 - tanh^2, in a form that keeps its precision where the softcap is nearly flat.
MC_FUNCTION float cap_slope(Curve curve, float x) {
  const float e = fast_exp2(at_least((x < 0 ? x : -x) * curve.rate, MC_NO_WEIGHT));
  return fast_divide(4 * e, (1 + e) * (1 + e));
}

// A token that is ignored or impossible has a constant log-probability, and no say in the gradient.
template <typename R>
MC_FUNCTION bool has_say(R row, Optional<Long> ignore_index, Long token) {
  return !is_ignored(ignore_index, token) && logit_at(row, token) != -infinity();
}
