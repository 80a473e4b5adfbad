// A position's softmax, merged by one simdgroup from the summaries of its tiles.

#include "curve.h"

// Weights and gaps are relative to the summary's own peak.
struct Summary {
  float peak;
  float mass;    // the sum of weights, which is NaN if a logit is
  float moment;  // the sum of weight * gap
};

MC_FUNCTION float strand_peak(const MC_IN_THREAD float* x) {
  float peak = -infinity();
  MC_UNROLL
  for (int i = 0; i < kPerLane; ++i) {
    peak = larger_number(peak, x[i]);
  }
  return peak;
}

// A simdgroup holds a tile in registers, finds its peak, and then spends one exp2 on each logit.
MC_FUNCTION Summary summary_of(MC_IN_THREAD float* x, float temperature, float softcap) {
  const float peak = lanes_max(strand_peak(x));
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

template <typename R>
MC_FUNCTION Summary summarize(R row, int tile, int lane, float temperature) {
  float x[kPerLane];
  load_logits(row, tile * kTile, lane, x);
  return summary_of(x, temperature, row.softcap);
}

// It also writes the tile's share of `count` peaks: one for each lane's strand, or else its own.
template <typename R>
MC_FUNCTION Summary summarize_with_peaks(R row, int tile, int lane, float temperature,
                                         MC_IN_DEVICE float* peaks, int count) {
  float x[kPerLane];
  load_logits(row, tile * kTile, lane, x);
  const float own = strand_peak(x);
  const Summary summary = summary_of(x, temperature, row.softcap);
  if (count > tile_count(row.vocab)) {
    peaks[tile * kLanes + lane] = own;
  } else if (lane == 0) {
    peaks[tile] = summary.peak;
  }
  return summary;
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

MC_FUNCTION float peak_of(Tiles tiles, int lane) {
  float peak = -infinity();
  for (int tile = lane; tile < tiles.count; tile += kLanes) {
    peak = larger_number(peak, tiles.summaries[tile].peak);
  }
  return lanes_max(peak);
}

MC_FUNCTION Softmax merge_tiles(Tiles tiles, int lane, float temperature, float softcap) {
  const float peak = peak_of(tiles, lane);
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

// A cutoff of NaN makes the position unusable, as a temperature of NaN does.
template <typename R>
MC_FUNCTION Softmax softmax_of(R row, Tiles tiles, int lane, float temperature) {
  return merge_tiles(tiles, lane, is_nan(row.cutoff) ? row.cutoff : temperature, row.softcap);
}

MC_FUNCTION float reported_peak(Softmax softmax) {
  return softmax.has_nan ? not_a_number() : softmax.peak;
}

MC_FUNCTION float tile_mass(Tiles tiles, Curve whole, int tile) {
  const Summary summary = tiles.summaries[tile];
  return weight_of(gap_of(whole, summary.peak)) * summary.mass;
}

// From the logit itself, since a weight far in the tail is 0.
MC_FUNCTION float logprob_of(Softmax softmax, float x) {
  const Curve curve = softmax.curve;
  const float gap = curve.softcap != 0
                        ? unbounded_capped_gap(curve, at_most(x, curve.origin)) * MC_LN2
                        : (x - curve.origin) / curve.temperature;
  return softmax.usable ? (x == -infinity() ? x : gap) - precise_log(softmax.mass) : not_a_number();
}

// With a peak of NaN, this and the next look for a NaN, as argmax does.
MC_FUNCTION int first_tile_with(Tiles tiles, int lane, float peak) {
  int first = tiles.count - 1;
  for (int tile = lane; tile < first; tile += kLanes) {
    const Summary summary = tiles.summaries[tile];
    first = (is_nan(peak) ? is_nan(summary.mass) : summary.peak == peak) ? tile : first;
  }
  return lanes_min(first);
}

// The lowest token with this logit, in a tile that load_logits has read.
MC_FUNCTION int first_token_with(const MC_IN_THREAD float* x, int start, int lane, float logit) {
  int first = kTile;
  MC_UNROLL
  for (int i = kPerLane - 1; i >= 0; --i) {
    first = x[i] == logit || is_nan(x[i]) ? token_at(0, 0, i) : first;
  }
  return lanes_min(token_at(start, lane, 0) + first);
}

// Of the logits that the softcap has made equal to the peak, the highest.
template <typename R>
MC_FUNCTION int highest_before_cap(R row, Tiles tiles, float peak, int first, int lane) {
  int best = row.vocab - 1;
  float highest = -infinity();
  MC_NO_UNROLL
  for (int tile = first; tile < tiles.count; ++tile) {
    const int end = tiles.summaries[tile].peak == peak ? at_most((tile + 1) * kTile, row.vocab) : 0;
    MC_NO_UNROLL
    for (int token = tile * kTile + lane; token < end; token += kLanes) {
      const float raw = float(row.logits[token * row.step]);
      if (raw > highest && edited_logit(row, token) == peak) {
        best = token;
        highest = raw;
      }
    }
  }
  return lanes_min(highest == lanes_max(highest) ? best : int(kLargestInt));
}

template <typename R>
MC_FUNCTION int greedy_token(R row, Tiles tiles, Softmax softmax, int lane) {
  const float peak = reported_peak(softmax);
  const int first = first_tile_with(tiles, lane, peak);
  if (row.first_cap != 0 && softmax.usable) {
    return highest_before_cap(row, tiles, peak, first, lane);
  }
  const int start = first * kTile;
  float x[kPerLane];
  load_logits(row, start, lane, x);
  return at_most(first_token_with(x, start, lane, peak), row.vocab - 1);
}

// Reads a tile as weights.
template <typename R>
MC_FUNCTION void load_weights(R row, Curve whole, int start, int lane, MC_IN_THREAD float* x) {
  load_logits(row, start, lane, x);
  to_gaps(whole, x);
  MC_UNROLL
  for (int i = 0; i < kPerLane; ++i) {
    x[i] = weight_of(x[i]);
  }
}

template <typename R>
MC_FUNCTION float weight_at(R row, Curve whole, Long token) {
  return weight_of(gap_of(whole, logit_at(row, token)));
}
