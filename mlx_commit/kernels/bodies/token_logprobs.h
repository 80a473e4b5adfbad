// One simdgroup to a position.

#include "../scoring.h"
#include "open_softmax.h"

for (int i = at.lane; i < token_ids_length; i += mc::kLanes) {
  const mc::Long token = mc::Long(token_ids[i]);
  const float logprob = mc::logprob_of(softmax, mc::logit_at(row, token));
  logprobs[i] = mc::is_ignored(ignore_index, token) ? 0.0f : logprob;
}
const float mass = mc::rival_mass(row, tiles, softmax, at.lane);
if (at.lane == 0) {
  peak[0] = softmax.peak;
  rivals[0] = mass;
}
