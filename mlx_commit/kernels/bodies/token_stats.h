// One simdgroup to a position. It reads two tiles again: the peak's, and the one that it draws.

#include "../race.h"
#include "open_softmax.h"

const int greedy = mc::greedy_token(row, tiles, softmax, at.lane);

mc::Long sampled = greedy;
if (token_ids.given) {
  sampled = mc::Long(token_ids.values[0]);
} else if (keys.given && softmax.usable && settings.temperature > 0) {
  const mc::Dice dice = mc::dice_of(keys, at.row, settings.first_position);
  sampled = mc::draw_token(row, tiles, softmax.curve, dice, at.lane);
}

if (at.lane == 0) {
  const float weight = mc::weight_at(row, softmax.curve, sampled);
  const float log_mass = mc::precise_log(softmax.mass);
  const float best = row.softcap != 0 ? mc::capped(softmax.peak, row.softcap) : softmax.peak;
  sampled_ids[0] = int(sampled);
  sampled_confidence[0] = mc::at_most(weight, 1.0f) / softmax.mass;
  greedy_ids[0] = greedy;
  greedy_confidence[0] = 1 / softmax.mass;
  entropy[0] = mc::at_least(log_mass - MC_LN2 * softmax.moment / softmax.mass, 0.0f);
  log_normalizer[0] = best / softmax.curve.temperature + log_mass;
  peak[0] = mc::reported_peak(softmax);
}
