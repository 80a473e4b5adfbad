// The edits to one position's logits: the masks, and the table that mark_tokens makes.

#include "launch.h"

struct TokenEdits {
  Optional<uint> allowed;
  Optional<uint> suppressed;
  Optional<uint> adjusted;
  Optional<int> adjusted_ids;
  Optional<float> adjustments;
};

MC_FUNCTION TokenEdits later(TokenEdits edits, int steps) {
  return TokenEdits{later(edits.allowed, steps), later(edits.suppressed, steps),
                    later(edits.adjusted, steps), later(edits.adjusted_ids, steps),
                    later(edits.adjustments, steps)};
}

// The bits of `token` and of those after it in its word. Past the mask's end they are 0.
MC_FUNCTION uint bits_from(Optional<uint> mask, int token) {
  const int word = int(uint(token) / kMaskWord);
  return word < mask.length ? mask.values[word] >> (uint(token) % kMaskWord) : 0u;
}

MC_FUNCTION uint barred_from(TokenEdits edits, int token) {
  const uint suppressed = bits_from(edits.suppressed, token);
  return edits.allowed.given ? suppressed | ~bits_from(edits.allowed, token) : suppressed;
}

// For a token whose bit is set in `adjusted`.
MC_FUNCTION float adjusted_logit(TokenEdits edits, int token, float logit) {
  int low = 0;
  int high = edits.adjusted_ids.length - 1;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    const bool is_before = edits.adjusted_ids.values[middle] < token;
    low = is_before ? middle + 1 : low;
    high = is_before ? high : middle;
  }
  const MC_IN_DEVICE float* adjustment = edits.adjustments.values + Long(low) * kAdjustment;
  const float biased = logit + adjustment[0];
  const float penalty = adjustment[1];
  // Fused by hand, so that every kernel that reads this logit gets the same bits.
  return biased < 0 ? multiply_add(biased, penalty, -adjustment[2])
                    : biased / penalty - adjustment[2];
}
