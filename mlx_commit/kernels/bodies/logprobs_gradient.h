// One simdgroup to a tile. The forward pass left the peak and the mass, so nothing is merged here.

#include "../scoring.h"

const int start = at.x / mc::kLanes * mc::kTile;
if (start >= launch.width) {
  return;
}
const mc::TokenEdits no_edits = {};
const auto row = mc::row_of(logits, launch.width, no_edits, -mc::infinity(), settings.softcap);
const mc::Curve curve =
    mc::curve_from(peak[0], mc::scoring_temperature(settings.temperature), settings.softcap);

float total = 0;
for (int i = at.lane; i < token_ids_length; i += mc::kLanes) {
  total += mc::has_say(row, ignore_index, mc::Long(token_ids[i])) ? cotangents[i] : 0.0f;
}
total = mc::lanes_sum(total);

const float divisor = (1 + rivals[0]) * curve.temperature;
const float scale = mc::within(-total / divisor, -mc::largest_float(), mc::largest_float());
float x[mc::kPerLane] = {};
if (total != 0) {
  if (curve.softcap == 0) {
    mc::load_weights(row, curve, start, at.lane, x);
  } else {
    mc::load_logits(row, start, at.lane, x);
    MC_UNROLL
    for (int i = 0; i < mc::kPerLane; ++i) {
      x[i] = mc::weight_of(mc::gap_of(curve, x[i])) * mc::cap_slope(curve, x[i]);
    }
  }
  MC_UNROLL
  for (int i = 0; i < mc::kPerLane; ++i) {
    x[i] *= scale;
  }
}
mc::store_tile(gradient, row.vocab, start, at.lane, x);
if (mc::is_nan(divisor)) {
  return;
}

// The lane that has just stored a token that was asked for stores it again.
for (int i = 0; i < token_ids_length; ++i) {
  const mc::Long token = mc::Long(token_ids[i]);
  const bool is_in_tile = token >= start && token < start + mc::kTile;
  const bool is_mine = is_in_tile && int(token) / mc::kChunk % mc::kLanes == at.lane;
  if (is_mine && mc::has_say(row, ignore_index, token)) {
    float own = 0;
    for (int j = 0; j < token_ids_length; ++j) {
      own += mc::Long(token_ids[j]) == token ? cotangents[j] : 0.0f;
    }
    // The others' mass stands for 1 - p, which would cancel.
    const float logit = mc::logit_at(row, token);
    const float weight = mc::weight_of(mc::gap_of(curve, logit));
    const float pull = own * (rivals[0] + (1 - weight)) - (total - own) * weight;
    const float slope = curve.softcap == 0 ? 1.0f : mc::cap_slope(curve, logit);
    mc::put(gradient + token, pull / divisor * slope);
  }
}
