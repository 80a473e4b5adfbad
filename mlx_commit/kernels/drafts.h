// Speculative sampling. contract/drafts.py has the terms.
//
// A first launch tries draws from the target, which settle nearly every position. For those that
// stay open, a second works out the excess of each tile. The last concludes from both.

#include "race.h"

// What a redraw gives where the prefix before it fails its test.
enum { kFailed = -2 };

struct Trial {
  int token;          // If the trial is open, a draw from the target, in case there is no excess.
  float open_weight;  // That of the prefix, or 0 if the trial is settled.
};

// A tile's part of the excess, and the winner of the race among its tokens.
struct Excess {
  Runner best;
  float mass;
};

MC_FUNCTION bool draws(Optional<uint> keys, Redrawing settings) {
  return keys.given && settings.temperature > 0 && settings.draft_temperature >= 0;
}

// A position's place in its batch row.
template <typename Id>
MC_FUNCTION int place_among(Optional<Id> draft_ids, int position) {
  return draft_ids.given ? position % draft_ids.run : 0;
}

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

// Tests a prefix of this weight, and if it passes, draws from its excess. An attempt fails with
// probability 1 - w and succeeds with probability m, so neither needs m to be known. It ends as
// often as a redraw is called for, so a position needs one on average. After the last, the trial
// is left open.
template <typename R, typename D>
MC_FUNCTION Trial redraw(R row, Tiles tiles, Softmax softmax, D drafter, float weight, int attempts,
                         Dice dice, int lane) {
  Trial trial = Trial{-1, 0};
  MC_NO_UNROLL
  for (int attempt = 0; trial.token == -1; ++attempt) {
    const Dice fresh = further(dice, attempt);
    const float fraction = uniform(fresh, kAside, 0);
    const bool is_open = attempt == attempts;
    if (!is_open && fraction >= weight) {
      trial.token = kFailed;
    } else {
      const int drawn = draw_token(row, tiles, softmax.curve, fresh, lane);
      const float p = target_probability(row, softmax, drawn);
      const bool is_kept = is_open || fraction * p >= drafted_probability(drafter, drawn);
      trial = Trial{is_kept ? drawn : -1, is_open ? weight : 0.0f};
    }
  }
  return trial;
}

MC_FUNCTION Excess across_lanes(Excess own) {
  return Excess{Runner{lanes_max(own.best.speed), winner(own.best)}, lanes_sum(own.mass)};
}

// Few positions come to this, so it reads token by token, which keeps the kernel small.
template <typename R, typename D>
MC_FUNCTION Excess excess_in(R row, Softmax softmax, D drafter, float weight, Dice dice, int tile,
                             int lane) {
  Excess own = Excess{Runner{0, -1}, 0};
  MC_NO_UNROLL
  for (int token = tile * kTile + lane; token < (tile + 1) * kTile; token += kLanes) {
    const float p = weight * target_probability(row, softmax, token);
    const float excess = p > 0 ? p - drafted_probability(drafter, token) : 0.0f;
    if (excess > 0) {
      own = Excess{enter(own.best, dice, kAmongTokens, token, excess), own.mass + excess};
    }
  }
  return across_lanes(own);
}

// The token that a trial comes to, or kFailed.
MC_FUNCTION int concluded(Trial trial, const MC_IN_DEVICE Excess* excesses, int tiles, Dice dice,
                          int lane) {
  const float weight = trial.open_weight;
  if (weight == 0) {
    return trial.token;
  }
  Excess own = Excess{Runner{0, -1}, 0};
  for (int tile = lane; tile < tiles; tile += kLanes) {
    const Excess part = excesses[tile];
    own = Excess{part.best.speed > own.best.speed ? part.best : own.best, own.mass + part.mass};
  }
  const Excess all = across_lanes(own);
  const bool fails = weight < 1 && uniform(dice, kAside, 0) * (all.mass + (1 - weight)) >= all.mass;
  return fails ? int(kFailed) : all.best.index < 0 ? trial.token : all.best.index;
}
