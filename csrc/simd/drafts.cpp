// Speculative sampling. mlx_commit/contract/drafts.py has the terms.
#include "draws.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

// What a redraw gives where the prefix before it fails its test.
constexpr int kFailed = -2;
// Positions are numbered from here, so that the key which drew the drafts gives other numbers.
constexpr int64_t kOwnNumbers = int64_t{1} << 40;

// What the drafter gave each token at one position. Without its logits, the draft had it all.
class Drafter {
 public:
  const int64_t draft;  // or -1

  template <typename Call>
  Drafter(const Call& call, int64_t position)
      : draft(draft_at(call, position)),
        confidence_(draft >= 0 && call.draft_logits && call.settings(position).draft_temperature > 0
                        ? call.draft_confidence[position].real(position % call.draft_ids.run)
                        : kNan),
        softmax_(is_certain() ? Softmax({call.logits.tensor, position, {}, 0}, 1, 0, 0)
                              : softmax_of(call, position)) {}

  double probability(int64_t id) const {
    if (is_certain()) {
      return id == draft;
    }
    return softmax_.weigher.weight(softmax_.logits.at(id)) * (double{confidence_} / kExpUnit);
  }

  // Takes the drafter's probabilities, in units of `mass`, from a tile of the target's weights.
  void subtract(int tile, int length, double mass, float* weights) const {
    if (is_certain()) {
      if (draft >= 0 && draft / kTile == tile) {
        weights[draft % kTile] = 0;
      }
      return;
    }
    alignas(64) float own[kTile];
    const int shared = tile < softmax_.logits.tiles() ? min(softmax_.weigh(tile, own), length) : 0;
    const float scale = min<double>(mass * confidence_ / kExpUnit, FLT_MAX);
    for (int i = 0; i < shared; i += kLanes) {
      store(weights + i, max(load_floats(weights + i) - load_floats(own + i) * scale, Floats{}));
    }
  }

 private:
  bool is_certain() const { return !(confidence_ > 0); }

  template <typename Call>
  static int64_t draft_at(const Call& call, int64_t position) {
    const Redrawing settings = call.settings(position);
    const int64_t index = position % call.draft_ids.run;
    const int64_t id = index < call.draft_ids.length ? call.draft_ids[position].integer(index) : -1;
    return id >= 0 && id < max(settings.vocab, settings.draft_vocab) ? id : -1;
  }

  template <typename Call>
  static Softmax softmax_of(const Call& call, int64_t position) {
    const Redrawing settings = call.settings(position);
    const int64_t index = position % call.draft_ids.run;
    const int64_t drafted = position / call.draft_ids.run * call.draft_ids.length + index;
    const float cutoff = call.draft_cutoff ? call.draft_cutoff[position].real(index) : -kInfinity;
    Softmax softmax({call.draft_logits.tensor, drafted, {call, position}, settings.softcap},
                    settings.draft_temperature, settings.softcap, cutoff);
    softmax.weigher.set_peak(call.draft_peak[position].real(index));
    return softmax;
  }

  float confidence_;
  Softmax softmax_;
};

double probability(const Softmax& target, int64_t id) {
  return target.weigher.weight(target.logits.at(id)) / target.mass;
}

// As `redraw`, by one whole pass. It gives -1 if the prefix passes with no excess.
int64_t draw_excess(const Softmax& target, const Drafter& drafter, double weight, Random& random) {
  alignas(64) float excess[kTile];
  int64_t drawn = -1;
  double total = 0;
  for (int tile = 0; tile < target.logits.tiles(); ++tile) {
    const int length = target.weigh(tile, excess);
    drafter.subtract(tile, length, target.mass / weight, excess);
    Floats sums = {};
    for (int i = 0; i < length; i += kLanes) {
      sums += load_floats(excess + i);
    }
    const double mass = reduce_sum(sums);
    if (random.uniform() * (total += mass) < mass) {
      drawn = int64_t{tile} * kTile + choose(excess, length, 1, random);
    }
  }
  const double mass = total * weight / target.mass;
  return weight < 1 && random.uniform() * (mass + 1 - weight) >= mass ? kFailed : drawn;
}

// Tests a prefix of this weight, and if it passes, draws from its excess. An attempt fails with
// probability 1 - w and succeeds with probability m, so neither needs m to be known. It ends as
// often as a redraw is called for, so a position needs one on average.
int64_t redraw(const Softmax& target, const float* masses, const Drafter& drafter, double weight,
               int attempts, Random& random) {
  for (int attempt = 0; attempt < attempts; ++attempt) {
    const double uniform = random.uniform();
    if (uniform >= weight) {
      return kFailed;
    }
    const int64_t id = draw_token(target, masses, random);
    if (uniform * probability(target, id) >= drafter.probability(id)) {
      return id;
    }
  }
  const int64_t id = draw_excess(target, drafter, weight, random);
  return id == -1 ? draw_token(target, masses, random) : id;
}

template <typename Call>
bool draws(const Call& call, int64_t position) {
  const Redrawing settings = call.settings(position);
  return call.keys && settings.temperature > 0 && settings.draft_temperature >= 0;
}

template <typename Call>
int64_t settle_greedily(const Call& call, int64_t position) {
  Softmax target = Softmax::of(call, position);
  target.scan<false>();
  const bool is_usable = target.is_usable() && call.settings(position).draft_temperature >= 0;
  return is_usable ? greedy_id(target) : -1;
}

int64_t settle(const SettleDraftsCall& call, int64_t position) {
  Softmax target = Softmax::of(call, position);
  const TileSummaries tiles(target, call.scratch);
  if (!target.is_usable()) {
    return -1;
  }
  Random random = random_for(call, position, kOwnNumbers);
  const Drafter drafter(call, position);
  if (random.uniform() * drafter.probability(drafter.draft) < probability(target, drafter.draft)) {
    return drafter.draft;
  }
  return redraw(target, tiles.masses, drafter, 1, call.settings(position).attempts, random);
}

// What the first phase of settle_blocks leaves at each position. The tiles' masses follow.
enum Note { kPeak, kPeakTile, kMass, kWeight, kMasses };

void take_notes(const SettleBlocksCall& call, int64_t position) {
  Softmax target = Softmax::of(call, position);
  const TileSummaries tiles(target, call.scratch);
  float* notes = call.notes.at<float>(position);
  notes[kPeak] = target.peak;
  notes[kPeakTile] = target.peak_tile;
  notes[kMass] = target.is_usable() ? target.mass : 0;
  __builtin_memcpy(notes + kMasses, tiles.masses, target.logits.tiles() * sizeof(float));
}

// Weighs a row's prefixes, and tests them from the longest down.
void settle_block(const SettleBlocksCall& call, int64_t first) {
  const auto notes_at = [&](int64_t position) { return call.notes.at<float>(position); };
  const auto target_at = [&](int64_t position) {
    Softmax target = Softmax::of(call, position);
    target.resume(notes_at(position)[kPeak], notes_at(position)[kPeakTile]);
    target.mass = notes_at(position)[kMass];
    return target;
  };
  int32_t* ids = call.token_ids.at<int32_t>(0);
  __builtin_memset(ids + first, 0xff, call.draft_ids.run * sizeof(int32_t));

  int64_t last = first;
  for (notes_at(first)[kWeight] = 1; notes_at(last)[kMass] > 0; ++last) {
    const Drafter drafter(call, last);
    const double kept = notes_at(last)[kWeight] * probability(target_at(last), drafter.draft);
    if (!(kept > FLT_MIN)) {
      break;
    }
    ids[last] = drafter.draft;
    notes_at(last + 1)[kWeight] = min(kept / drafter.probability(drafter.draft), 1.0);
  }
  for (int64_t id = kFailed; id == kFailed; --last) {
    Random random = random_for(call, last, kOwnNumbers);
    const float* notes = notes_at(last);
    if (notes[kMass] > 0) {
      id = redraw(target_at(last), notes + kMasses, Drafter(call, last), notes[kWeight],
                  call.settings(last).attempts, random);
    } else if (random.uniform() < notes[kWeight]) {
      id = -1;
    }
    ids[last] = max<int64_t>(id, -1);
  }
}

}  // namespace

void settle_drafts(const SettleDraftsCall& call) {
  for (int64_t position = call.begin; position < call.end; ++position) {
    *call.token_ids.at<int32_t>(position) =
        draws(call, position) ? settle(call, position) : settle_greedily(call, position);
  }
}

// All positions are scanned side by side, and then the first of each row settles the row.
void settle_blocks(const SettleBlocksCall& call) {
  for (int64_t position = call.begin; position < call.end; ++position) {
    if (call.phase == 0 && draws(call, position)) {
      take_notes(call, position);
    } else if (call.phase == 0) {
      *call.token_ids.at<int32_t>(position) = settle_greedily(call, position);
    } else if (position % call.draft_ids.run == 0 && draws(call, position)) {
      settle_block(call, position);
    }
  }
}

void draft_lengths(const DraftLengthsCall& call) {
  for (int64_t row = call.begin; row < call.end; ++row) {
    const int32_t* ids = call.token_ids.at<int32_t>(row);
    const Values drafts = call.draft_ids[row];
    const StopIds stops(call.stop_ids, row);
    int last = 0;
    while (last < call.draft_ids.length && ids[last] >= 0 && ids[last] == drafts.integer(last) &&
           !stops.contain(ids[last])) {
      ++last;
    }
    *call.lengths.at<int32_t>(row) =
        min(last + (ids[last] >= 0), max(call.settings(row).max_length, 0));
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
