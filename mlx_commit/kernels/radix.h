// Radix selection of a cutoff, one threadgroup to a position.
//
// Each pass spreads the keys that are still possible over a histogram, and keeps the bin in which
// the total from the top reaches a target. Totals are integers, counts or fixed-point masses, so
// they do not depend on the order of the atomic additions.

#include "group.h"
#include "softmax.h"

enum {
  kBinBits = 11,
  kBins = 1 << kBinBits,
  kSegment = kBins / kLanes,
};

// A weight of 1 is 2^39, so that 2^24 of them fit 64 bits.
#define MC_UNIT_MASS 549755813888.0f

struct Histogram {
  MC_IN_GROUP Counter* low_words;
  MC_IN_GROUP Counter* high_words;
  MC_IN_GROUP Ulong* segments;
};

MC_FUNCTION void add_mass(Histogram histogram, uint bin, float weight) {
  const float scaled = weight * (MC_UNIT_MASS / 4294967296.0f);
  const uint whole = uint(scaled);
  const uint low = uint((scaled - float(whole)) * 4294967296.0f);
  const uint carry = counter_add(histogram.low_words + bin, low) + low < low ? 1u : 0u;
  if (whole + carry) {
    counter_add(histogram.high_words + bin, whole + carry);
  }
}

MC_FUNCTION Ulong bin_total(Histogram histogram, int bin) {
  return Ulong(counter_read(histogram.high_words + bin)) << 32 |
         Ulong(counter_read(histogram.low_words + bin));
}

// The low bits of a float32 that are 0 in every logit. Dropping them saves passes.
MC_FUNCTION int unused_bits(const MC_IN_DEVICE float*) {
  return 0;
}

MC_FUNCTION int unused_bits(const MC_IN_DEVICE Half*) {
  return 13;
}

MC_FUNCTION int unused_bits(const MC_IN_DEVICE Bfloat*) {
  return 16;
}

// The keys from `low` to `low + span`, in bins of 2^shift.
struct KeyRange {
  int low;
  uint span;
  int shift;
  int dropped;
};

template <bool kByMass, typename R>
MC_FUNCTION void fill_histogram(Group group, Histogram histogram, R row, Tiles tiles, Curve curve,
                                KeyRange range) {
  for (int bin = group.index; bin < kBins; bin += group.size) {
    counter_clear(histogram.low_words + bin);
    counter_clear(histogram.high_words + bin);
  }
  group_barrier();

  for (int tile = group.index / kLanes; tile < tiles.count; tile += group.size / kLanes) {
    if (order_key(tiles.summaries[tile].peak, range.dropped) < range.low) {
      continue;
    }
    float x[kPerLane];
    load_logits(row, tile * kTile, group.lane, x);
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const uint above = uint(order_key(x[i], range.dropped)) - uint(range.low);
      if (above <= range.span) {
        if (kByMass) {
          add_mass(histogram, above >> range.shift, at_most(weight_of(gap_of(curve, x[i])), 1.0f));
        } else {
          counter_add(histogram.low_words + (above >> range.shift), 1u);
        }
      }
    }
  }
  group_barrier();

  if (group.index < kLanes) {
    Ulong total = 0;
    for (int i = 0; i < kSegment; ++i) {
      // Each lane starts in a memory bank of its own.
      total += bin_total(histogram, group.index * kSegment + (i + group.index) % kSegment);
    }
    histogram.segments[group.index] = total;
  }
  group_barrier();
}

// The highest logit at or above which the count or mass reaches `target`, or if that is 0, `share`
// of all from `lowest` up. Where nothing reaches it, the least logit from `lowest` up.
template <bool kByMass, typename R>
MC_FUNCTION float highest_reaching(Group group, Histogram histogram, R row, Tiles tiles,
                                   Softmax softmax, float lowest, Ulong target, float share) {
  KeyRange range;
  range.dropped = row.edits.adjusted.given ? 0 : unused_bits(row.logits);
  range.low = order_key(within(lowest, -largest_float(), softmax.peak), range.dropped);
  range.span = uint(order_key(softmax.peak, range.dropped)) - uint(range.low);

  while (range.span > 0) {
    range.shift = at_least(32 - leading_zeros(range.span) - kBinBits, 0);
    fill_histogram<kByMass>(group, histogram, row, tiles, softmax.curve, range);

    Ulong total = 0;
    for (int segment = 0; segment < kLanes; ++segment) {
      total += histogram.segments[segment];
    }
    target = within(target ? target : Ulong(share * float(total)), Ulong(1), total);
    int segment = kLanes - 1;
    for (; segment > 0 && histogram.segments[segment] < target; --segment) {
      target -= histogram.segments[segment];
    }
    int bin = (segment + 1) * kSegment - 1;
    for (; bin > 0 && bin_total(histogram, bin) < target; --bin) {
      target -= bin_total(histogram, bin);
    }
    group_barrier();

    const uint skipped = at_most(uint(bin) << range.shift, range.span);
    range.low = int(uint(range.low) + skipped);
    range.span = at_most(range.span - skipped, (1u << range.shift) - 1);
  }
  return from_order_key(range.low, range.dropped);
}

// A logit that at least k tokens reach: the kth greatest of the peaks that threads hold.
MC_FUNCTION float reached_by(Group group, Tiles tiles, int k) {
  float own = -infinity();
  for (int tile = group.index; tile < tiles.count; tile += group.size) {
    own = larger_number(own, tiles.summaries[tile].peak);
  }
  group.scratch->threads[group.index] = own;
  group_barrier();
  int reaching = 0;
  for (int i = 0; i < at_most(group.size, tiles.count); ++i) {
    reaching += group.scratch->threads[i] >= own ? 1 : 0;
  }
  return group_max(group, reaching >= k ? own : -infinity());
}
