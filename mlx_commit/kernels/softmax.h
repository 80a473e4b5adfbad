// A position's softmax, merged by one simdgroup from the summaries of its tiles.

#include "curve.h"

// Weights and gaps are relative to the summary's own peak.
struct Summary {
  float peak;
  float mass;    // the sum of weights, which is NaN if a logit is
  float moment;  // the sum of weight * gap
};

// A simdgroup holds a tile in registers, finds its peak, and then spends one exp2 on each logit.
template <typename R>
MC_FUNCTION Summary summarize(R row, int tile, int lane, float temperature, float softcap) {
  float x[kPerLane];
  load_logits(row, tile * kTile, lane, x);
  float peak = -infinity();
  MC_UNROLL
  for (int i = 0; i < kPerLane; ++i) {
    peak = larger_number(peak, x[i]);
  }
  peak = lanes_max(peak);

  to_gaps(curve_from(peak, temperature, softcap), x);
  float mass = 0;
  float moment = 0;
  MC_UNROLL
  for (int i = 0; i < kPerLane; ++i) {
    const float weight = fast_exp2(x[i]);
    mass += weight;
    moment = multiply_add(weight, x[i], moment);
  }
  return Summary{peak, lanes_sum(mass), lanes_sum(moment)};
}

MC_FUNCTION int tile_count(int vocab) {
  return (vocab + kTile - 1) / kTile;
}

struct Tiles {
  const MC_IN_DEVICE Summary* summaries;
  int count;
};

MC_FUNCTION Tiles tiles_of(const MC_IN_DEVICE float* summaries, int vocab) {
  return Tiles{reinterpret_cast<const MC_IN_DEVICE Summary*>(summaries), tile_count(vocab)};
}

// At 0 the statistics are those of 1. A negative or NaN one makes the position unusable.
MC_FUNCTION float scoring_temperature(float temperature) {
  return temperature > 0 ? temperature : 1.0f;
}

struct Softmax {
  Curve curve;
  float peak;
  float mass;  // NaN unless usable
  float moment;
  bool usable;
  bool has_nan;
};

MC_FUNCTION Softmax merge_tiles(Tiles tiles, int lane, float temperature, float softcap) {
  float peak = -infinity();
  for (int tile = lane; tile < tiles.count; tile += kLanes) {
    peak = larger_number(peak, tiles.summaries[tile].peak);
  }
  peak = lanes_max(peak);

  const Curve curve = curve_from(peak, scoring_temperature(temperature), softcap);
  float mass = 0;
  float moment = 0;
  for (int tile = lane; tile < tiles.count; tile += kLanes) {
    const Summary summary = tiles.summaries[tile];
    const float gap = gap_of(curve, summary.peak);
    const float weight = weight_of(gap);
    mass += weight * summary.mass;
    moment += weight * multiply_add(gap, summary.mass, summary.moment);
  }
  mass = lanes_sum(mass);
  moment = lanes_sum(moment);

  const bool usable = peak > -infinity() && !is_nan(mass) && temperature >= 0;
  // Without a softcap, a peak of +inf makes the mass NaN too.
  const bool has_nan = is_nan(mass) && (softcap != 0 || peak < infinity());
  return Softmax{curve,  peak,   usable ? at_least(mass, 1.0f) : not_a_number(),
                 moment, usable, has_nan};
}

MC_FUNCTION int first_tile_with(Tiles tiles, int lane, float peak) {
  int first = tiles.count - 1;
  for (int tile = lane; tile < first; tile += kLanes) {
    first = tiles.summaries[tile].peak == peak ? tile : first;
  }
  return lanes_min(first);
}

// The lowest token with this logit, in a tile that load_logits has read.
MC_FUNCTION int first_token_with(const MC_IN_THREAD float* x, int start, int lane, float logit) {
  int first = kTile;
  MC_UNROLL
  for (int i = kPerLane - 1; i >= 0; --i) {
    first = x[i] == logit ? token_at(0, 0, i) : first;
  }
  return lanes_min(token_at(start, lane, 0) + first);
}
