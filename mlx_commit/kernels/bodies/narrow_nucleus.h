// One pass of the search, with a threadgroup to each part of a position's tiles.

#include "open_filters.h"

const int part = at.x / at.group_size;
mc::clear_bins(group, histogram, mc::kPartBins);
mc::group_barrier();
if (search.span > 0) {
  mc::fill_bins<true>(group, histogram, row, tiles, softmax.curve, search,
                      mc::shift_for(search, mc::kPartBinBits), part, mc::kParts);
}
mc::group_barrier();
for (int bin = at.index; bin < mc::kPartBins; bin += at.group_size) {
  mc::to_words(mc::bin_total(histogram, bin), new_partials + mc::partial_at(part, bin));
}
if (at.x == 0) {
  mc::save_search(search, new_partials);
}
