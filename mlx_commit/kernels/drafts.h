// Speculative sampling, one simdgroup to a position. contract/drafts.py has the terms.

#include "race.h"

// What the drafter gave each token. Where it is certain, the draft had it all.
template <typename R>
struct Drafter {
  R row;
  Curve curve;
  float confidence;  // in its best token
  Long draft;
  bool is_certain;
};

template <typename R>
MC_FUNCTION Drafter<R> drafter_of(R row, Curve curve, float confidence, Long draft) {
  return Drafter<R>{row, curve, confidence, draft, !(confidence > 0)};
}

template <typename D>
MC_FUNCTION float drafted_probability(D drafter, int token) {
  if (drafter.is_certain) {
    return token == drafter.draft ? 1.0f : 0.0f;
  }
  return weight_at(drafter.row, drafter.curve, Long(token)) * drafter.confidence;
}

template <typename R>
MC_FUNCTION float target_probability(R row, Softmax softmax, int token) {
  return weight_at(row, softmax.curve, Long(token)) * (1 / softmax.mass);
}

// A draw from the excess by one whole pass, or -1 if there is no excess. Few positions come to
// this, so it reads token by token, which keeps the kernel small.
template <typename R, typename D>
MC_FUNCTION int draw_excess(R row, Softmax softmax, D drafter, Dice dice, int lane) {
  Runner best = Runner{0, -1};
  MC_NO_UNROLL
  for (int token = lane; token < row.vocab; token += kLanes) {
    const float p = target_probability(row, softmax, token);
    const float excess = p > 0 ? p - drafted_probability(drafter, token) : 0.0f;
    if (excess > 0) {
      best = enter(best, dice, kAmongTokens, token, excess);
    }
  }
  return winner(best);
}
