// One simdgroup to a position. It reads two tiles again: the peak's, and the one that it draws.

#include "../race.h"
#include "open_softmax.h"

const int start = mc::first_tile_with(tiles, at.lane, softmax.peak) * mc::kTile;
float x[mc::kPerLane];
mc::load_logits(row, start, at.lane, x);
// In a row of NaNs no token has the peak.
const int greedy =
    mc::at_most(mc::first_token_with(x, start, at.lane, softmax.peak), row.vocab - 1);

mc::Long sampled = greedy;
if (launch.given.token_ids) {
  sampled = mc::Long(
      token_ids[mc::offset_of(at.row, &token_ids_shape[0], &token_ids_strides[0], token_ids_ndim)]);
} else if (launch.given.keys && softmax.usable && row_temperature > 0) {
  const auto key = keys + mc::row_serving(at.row, launch.given.keys) * keys_strides[0];
  const mc::Dice dice = {{key[0], key[keys_strides[1]]}, uint32_t(at.row % launch.given.keys)};
  sampled = mc::draw_token(row, tiles, softmax.curve, dice, at.lane);
}

if (at.lane == 0) {
  const float weight = mc::weight_of(mc::gap_of(softmax.curve, mc::logit_at(row, sampled)));
  const float log_mass = mc::precise_log(softmax.mass);
  const float cap = settings.softcap;
  const float best = cap != 0
                         ? cap * mc::precise_tanh(mc::within(softmax.peak / cap, -20.0f, 20.0f))
                         : softmax.peak;
  sampled_ids[at.row] = int(sampled);
  sampled_confidence[at.row] = mc::at_most(weight, 1.0f) / softmax.mass;
  greedy_ids[at.row] = greedy;
  greedy_confidence[at.row] = 1 / softmax.mass;
  entropy[at.row] = mc::at_least(log_mass - MC_LN2 * softmax.moment / softmax.mass, 0.0f);
  log_normalizer[at.row] = best / softmax.curve.temperature + log_mass;
  peak[at.row] = softmax.has_nan ? mc::not_a_number() : softmax.peak;
}
