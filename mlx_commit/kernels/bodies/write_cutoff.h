// Ends the search that open_filters began. Tiles whose peak is below the keys in question are never
// read.

const float no_filter = is_valid ? -mc::infinity() : mc::not_a_number();
float lowest = no_filter;
if (softmax.usable && is_valid) {
  mc::Contenders contenders = {-mc::infinity(), 0, shortlist->logits};
  if (has_top_k) {
    contenders =
        mc::contenders_for(group, shortlist, row, mc::Peaks{peaks, peaks_length}, settings.top_k);
    lowest = mc::kth_highest(group, histogram, row, tiles, contenders, softmax, settings.top_k);
    search = mc::search_from(row, lowest, softmax.peak, 0);
  }
  if (has_top_p) {
    lowest = mc::highest_reaching<true>(group, histogram, row, tiles, contenders, softmax.curve,
                                        search, settings.top_p);
  }
  lowest = mc::larger_number(lowest, mc::min_p_cutoff(softmax.curve, softmax.peak, settings.min_p));
}
if (at.index == 0) {
  least_kept[0] = mc::at_most(lowest, softmax.peak);
  unfiltered[0] = no_filter;
}
