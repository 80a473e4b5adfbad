// How a kernel starts that searches for the cutoff of the filters.

#include "../partials.h"
#include "open_radix.h"

const mc::Optional<float> cutoff = {temperature.values, false, 0, 0};  // There is none yet.
#include "open_softmax.h"

const bool is_valid = settings.top_k >= 0 && settings.top_p >= mc::smallest_normal() &&
                      settings.top_p <= 1 && settings.min_p >= 0 && settings.min_p <= 1;
const bool has_top_k = settings.top_k > 0 && settings.top_k < row.vocab;
const bool has_top_p = settings.top_p < 1;
mc::Search search = {0, 0, 0, 0};
if (softmax.usable && is_valid && has_top_p && !has_top_k) {
  search =
      mc::resumed(group, histogram, partials, mc::nucleus_search(row, softmax, settings.top_p));
}
