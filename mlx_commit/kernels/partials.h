// A radix search whose passes are launches of their own, with a threadgroup to each part of the
// tiles. A pass leaves the search as it found it, and then each part's bins, as pairs of words.

#include "radix.h"

enum { kPartBinBits = 8 };
static_assert(1 << kPartBinBits == kPartBins, "the contract sizes the partials");

MC_FUNCTION int partial_at(int part, int bin) {
  return kSearchWords + 2 * (part * kPartBins + bin);
}

MC_FUNCTION Ulong from_words(const MC_IN_DEVICE uint* words) {
  return Ulong(words[1]) << 32 | Ulong(words[0]);
}

MC_FUNCTION void to_words(Ulong value, MC_IN_DEVICE uint* words) {
  words[0] = uint(value);
  words[1] = uint(value >> 32);
}

MC_FUNCTION void save_search(Search search, MC_IN_DEVICE uint* partials) {
  partials[0] = uint(search.low);
  partials[1] = search.span;
  to_words(search.target, partials + 2);
}

// The search as the last pass narrowed it, or `first` if there was none.
MC_FUNCTION Search resumed(Group group, Histogram histogram, Optional<uint> partials,
                           Search first) {
  if (!partials.given) {
    return first;
  }
  Search search = {int(partials.values[0]), partials.values[1], first.dropped,
                   from_words(partials.values + 2)};
  clear_bins(group, histogram, kPartBins);
  for (int bin = group.index; bin < kPartBins; bin += group.size) {
    Ulong total = 0;
    for (int part = 0; part < kParts; ++part) {
      total += from_words(partials.values + partial_at(part, bin));
    }
    counter_add(histogram.low_words + bin, uint(total));
    counter_add(histogram.high_words + bin, uint(total >> 32));
  }
  group_barrier();
  Ulong total = 0;
  for (int bin = 0; bin < kPartBins; ++bin) {
    total += bin_total(histogram, bin);
  }
  search.target = at_most(search.target, total);
  search = narrowed(search, histogram, kPartBins - 1, shift_for(search, kPartBinBits));
  group_barrier();
  return search;
}
