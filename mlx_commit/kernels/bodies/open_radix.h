// The threadgroup memory of a radix selection.

#include "../radix.h"

MC_SHARED mc::Scratch scratch;
MC_SHARED mc::Counter low_words[mc::kBins];
MC_SHARED mc::Counter high_words[mc::kBins];
MC_SHARED mc::Ulong segments[mc::kLanes];
const mc::Group group = mc::group_of(at, &scratch);
const mc::Histogram histogram = {low_words, high_words, segments};
