// One threadgroup to a position. Tiles whose peak is below the keys in question are never read.

#include "open_radix.h"

const mc::Optional<float> cutoff = {temperature.values, false, 0, 0};  // There is none yet.
#include "open_softmax.h"

const bool is_valid = settings.top_k >= 0 && settings.top_p >= mc::smallest_normal() &&
                      settings.top_p <= 1 && settings.min_p >= 0 && settings.min_p <= 1;
const float no_filter = is_valid ? -mc::infinity() : mc::not_a_number();
const bool has_top_k = settings.top_k > 0 && settings.top_k < row.vocab;
float lowest = no_filter;
if (softmax.usable && is_valid) {
  if (has_top_k) {
    lowest = mc::highest_reaching<false>(group, histogram, row, tiles, softmax,
                                         mc::reached_by(group, tiles, settings.top_k),
                                         mc::Ulong(settings.top_k), 0);
  }
  if (settings.top_p < 1) {
    mc::Ulong target = 0;
    if (!has_top_k) {
      // Even a whole vocabulary of tokens this light holds less than the mass that top_p drops.
      const float light = 0.5f * (1 - settings.top_p) * softmax.mass / float(row.vocab);
      lowest = mc::logit_weighing(softmax.curve, light);
      target = mc::Ulong(settings.top_p * softmax.mass * MC_UNIT_MASS);
    }
    lowest = mc::highest_reaching<true>(group, histogram, row, tiles, softmax, lowest, target,
                                        settings.top_p);
  }
  if (settings.min_p > 0) {
    lowest = mc::larger_number(lowest, settings.min_p < 1
                                           ? mc::logit_weighing(softmax.curve, settings.min_p)
                                           : softmax.peak);
  }
}
if (at.index == 0) {
  least_kept[0] = mc::at_most(lowest, softmax.peak);
  unfiltered[0] = no_filter;
}
