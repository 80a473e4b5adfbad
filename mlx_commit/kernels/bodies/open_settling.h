// How a kernel starts that concludes the trials. A position that draws nothing ends here.

#include "../drafts.h"
#include "open_softmax.h"

if (!mc::draws(keys, settings)) {
  const int greedy = mc::greedy_token(row, tiles, softmax, at.lane);
  if (at.lane == 0) {
    token_ids[0] = softmax.usable && settings.draft_temperature >= 0 ? greedy : -1;
  }
  return;
}
const auto tried = reinterpret_cast<const MC_IN_DEVICE mc::Trial*>(trials.values);
const auto raced = reinterpret_cast<const MC_IN_DEVICE mc::Excess*>(excesses.values);
