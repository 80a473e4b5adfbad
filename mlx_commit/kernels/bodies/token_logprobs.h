// One simdgroup to a position.

#include "open_softmax.h"

for (int i = at.lane; i < token_ids_length; i += mc::kLanes) {
  logprobs[i] = mc::logprob_of(softmax, mc::logit_at(row, mc::Long(token_ids[i])));
}
