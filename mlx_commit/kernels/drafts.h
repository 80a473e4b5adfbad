// Speculative sampling, one simdgroup to a position. contract/drafts.py has the terms.

#include "race.h"

// What a redraw gives where the prefix before it fails its test.
enum { kFailed = -2 };

// A batch row's drafts, and what is known of the distributions that they came from.
template <typename Id, typename T>
struct Drafts {
  Optional<Id> ids;
  Strided<T> logits;
  Optional<float> peak;
  Optional<float> confidence;
  Optional<float> cutoff;
};

template <typename Id, typename T>
MC_FUNCTION Drafts<Id, T> drafts_of(Optional<Id> ids, Strided<T> logits, Optional<float> peak,
                                    Optional<float> confidence, Optional<float> cutoff) {
  return Drafts<Id, T>{ids, logits, peak, confidence, cutoff};
}

// What the drafter gave each token. Where it is certain, the draft had it all.
template <typename T>
struct Drafter {
  Row<T> row;
  Curve curve;
  float confidence;  // in its best token
  int draft;         // or -1
  bool is_certain;
};

template <typename Id, typename T>
MC_FUNCTION Drafter<T> drafter_at(Drafts<Id, T> drafts, int index, TokenEdits edits,
                                  Redrawing settings) {
  const Long id = index < drafts.ids.length ? Long(drafts.ids.values[index]) : -1;
  const int draft = id >= 0 && id < at_least(settings.vocab, settings.draft_vocab) ? int(id) : -1;
  const bool is_described = draft >= 0 && drafts.logits.given && settings.draft_temperature > 0;
  drafts.logits.values += is_described ? index * drafts.logits.row_step : 0;
  const float cutoff =
      is_described && drafts.cutoff.given ? drafts.cutoff.values[index] : -infinity();
  const Row<T> row = row_of(drafts.logits, settings.draft_vocab, edits, cutoff, settings.softcap);
  const Curve curve = curve_from(is_described ? drafts.peak.values[index] : 0.0f,
                                 scoring_temperature(settings.draft_temperature), row.softcap);
  const float confidence = is_described ? drafts.confidence.values[index] : 0.0f;
  return Drafter<T>{row, curve, confidence, draft, !(confidence > 0)};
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

// As `redraw`, by one whole pass. It gives -1 if the prefix passes with no excess. Few positions
// come to this, so it reads token by token, which keeps the kernel small.
template <typename R, typename D>
MC_FUNCTION int draw_excess(R row, Softmax softmax, D drafter, float weight, Dice dice, int lane) {
  Runner best = Runner{0, -1};
  float mass = 0;
  MC_NO_UNROLL
  for (int token = lane; token < row.vocab; token += kLanes) {
    const float p = weight * target_probability(row, softmax, token);
    const float excess = p > 0 ? p - drafted_probability(drafter, token) : 0.0f;
    if (excess > 0) {
      best = enter(best, dice, kAmongTokens, token, excess);
      mass += excess;
    }
  }
  mass = lanes_sum(mass);
  const int token = winner(best);
  const bool fails = weight < 1 && uniform(dice, kAside, 0) * (mass + (1 - weight)) >= mass;
  return fails ? int(kFailed) : token;
}

// Tests a prefix of this weight, and if it passes, draws from its excess. An attempt fails with
// probability 1 - w and succeeds with probability m, so neither needs m to be known. It ends as
// often as a redraw is called for, so a position needs one on average. After the last comes a
// whole pass, and if that finds no excess, any draw from the target will do.
template <typename R, typename D>
MC_FUNCTION int redraw(R row, Tiles tiles, Softmax softmax, D drafter, float weight, int attempts,
                       Dice dice, int lane) {
  int token = -1;
  MC_NO_UNROLL
  for (int attempt = 0; token == -1; ++attempt) {
    const Dice fresh = further(dice, attempt);
    const float fraction = uniform(fresh, kAside, 0);
    if (attempt == attempts) {
      token = draw_excess(row, softmax, drafter, weight, fresh, lane);
    } else if (fraction >= weight) {
      token = kFailed;
    } else {
      const int drawn = draw_token(row, tiles, softmax.curve, fresh, lane);
      const float p = target_probability(row, softmax, drawn);
      const bool is_kept =
          attempt > attempts || fraction * p >= drafted_probability(drafter, drawn);
      token = is_kept ? drawn : -1;
    }
  }
  return token;
}
