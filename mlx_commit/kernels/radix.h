// Radix selection of a cutoff, one threadgroup to a position.
//
// Each pass spreads the keys that are still possible over a histogram, and keeps the bin in which
// the total from the top reaches a target. Totals are integers, counts or fixed-point masses, so
// they do not depend on the order of the atomic additions.

#include "shortlist.h"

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

// The keys that may still be the answer, from `low` to `low + span`, and the count or mass that
// they must still add up to, from the top.
struct Search {
  int low;
  uint span;
  int dropped;
  Ulong target;
};

template <typename R>
MC_FUNCTION Search search_from(R row, float lowest, float peak, Ulong target) {
  const int dropped = row.edits.adjusted.given ? 0 : unused_bits(row.logits);
  const int low = order_key(within(lowest, -largest_float(), peak), dropped);
  return Search{low, uint(order_key(peak, dropped)) - uint(low), dropped, target};
}

// The search of top_p alone.
template <typename R>
MC_FUNCTION Search nucleus_search(R row, Softmax softmax, float top_p) {
  // Even a whole vocabulary of tokens this light holds less than the mass that top_p drops.
  const float light = 0.5f * (1 - top_p) * softmax.mass / float(row.vocab);
  const Ulong target = at_least(Ulong(top_p * softmax.mass * MC_UNIT_MASS), Ulong(1));
  return search_from(row, logit_weighing(softmax.curve, light), softmax.peak, target);
}

// A bin holds 2^shift keys.
MC_FUNCTION int shift_for(Search search, int bin_bits) {
  return at_least(32 - leading_zeros(search.span) - bin_bits, 0);
}

// Goes down from `bin` to the one in which the target is reached, and keeps its keys.
MC_FUNCTION Search narrowed(Search search, Histogram histogram, int bin, int shift) {
  for (; bin > 0 && bin_total(histogram, bin) < search.target; --bin) {
    search.target -= bin_total(histogram, bin);
  }
  const uint skipped = at_most(uint(bin) << shift, search.span);
  search.low = int(uint(search.low) + skipped);
  search.span = at_most(search.span - skipped, (1u << shift) - 1);
  return search;
}

MC_FUNCTION void clear_bins(Group group, Histogram histogram, int bins) {
  for (int bin = group.index; bin < bins; bin += group.size) {
    counter_clear(histogram.low_words + bin);
    counter_clear(histogram.high_words + bin);
  }
}

template <bool kByMass>
MC_FUNCTION void add_logit(Histogram histogram, Curve curve, Search search, int shift, float x) {
  const uint above = uint(order_key(x, search.dropped)) - uint(search.low);
  if (above <= search.span) {
    if (kByMass) {
      add_mass(histogram, above >> shift, at_most(weight_of(gap_of(curve, x)), 1.0f));
    } else {
      counter_add(histogram.low_words + (above >> shift), 1u);
    }
  }
}

// Adds the tiles of one part, which are every `parts`th from `part`.
template <bool kByMass, typename R>
MC_FUNCTION void fill_bins(Group group, Histogram histogram, R row, Tiles tiles, Curve curve,
                           Search search, int shift, int part, int parts) {
  for (int tile = part + group.index / kLanes * parts; tile < tiles.count;
       tile += group.size / kLanes * parts) {
    if (order_key(tiles.summaries[tile].peak, search.dropped) < search.low) {
      continue;
    }
    float x[kPerLane];
    load_logits(row, tile * kTile, group.lane, x);
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      add_logit<kByMass>(histogram, curve, search, shift, x[i]);
    }
  }
}

// The highest logit at or above which the count or mass reaches the target, or if that is 0,
// `share` of all that are searched. Where nothing reaches it, the least of those.
template <bool kByMass, typename R>
MC_FUNCTION float highest_reaching(Group group, Histogram histogram, R row, Tiles tiles,
                                   Contenders contenders, Curve curve, Search search, float share) {
  while (search.span > 0) {
    const int shift = shift_for(search, kBinBits);
    clear_bins(group, histogram, kBins);
    group_barrier();
    for (int i = group.index; i < contenders.listed; i += group.size) {
      add_logit<kByMass>(histogram, curve, search, shift, contenders.logits[i]);
    }
    if (!contenders.listed) {
      fill_bins<kByMass>(group, histogram, row, tiles, curve, search, shift, 0, 1);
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

    Ulong total = 0;
    for (int segment = 0; segment < kLanes; ++segment) {
      total += histogram.segments[segment];
    }
    search.target =
        within(search.target ? search.target : Ulong(share * float(total)), Ulong(1), total);
    int segment = kLanes - 1;
    for (; segment > 0 && histogram.segments[segment] < search.target; --segment) {
      search.target -= histogram.segments[segment];
    }
    search = narrowed(search, histogram, (segment + 1) * kSegment - 1, shift);
    group_barrier();
  }
  return from_order_key(search.low, search.dropped);
}

// The kth highest logit, or the lowest where there are fewer.
template <typename R>
MC_FUNCTION float kth_highest(Group group, Histogram histogram, R row, Tiles tiles,
                              Contenders contenders, Softmax softmax, int k) {
  const Search search = search_from(row, contenders.lowest, softmax.peak, Ulong(k));
  return highest_reaching<false>(group, histogram, row, tiles, contenders, softmax.curve, search,
                                 0);
}
