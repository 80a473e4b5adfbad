// Speculative sampling. mlx_commit/contract/drafts.py has the terms.
#include "draws.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

// What the drafter gave each token at one position. Without its logits, the draft had it all.
class Drafter {
 public:
  Drafter(const SettleDraftsCall& call, int64_t position, int64_t index, int64_t draft)
      : draft_(draft),
        confidence_(call.draft_logits ? call.draft_confidence[position].real(index) : kNan),
        softmax_(is_certain() ? Softmax::of(call, position) : softmax_of(call, position, index)) {}

  double probability(int64_t id) const {
    if (is_certain()) {
      return id == draft_;
    }
    return softmax_.weigher.weight(softmax_.logits.at(id)) * (double{confidence_} / kExpUnit);
  }

  // Turns a tile of the target's weights into its excess.
  void subtract(int tile, int length, double target_mass, float* weights) const {
    if (is_certain()) {
      if (draft_ / kTile == tile) {
        weights[draft_ % kTile] = 0;
      }
      return;
    }
    alignas(64) float own[kTile];
    softmax_.weigh(tile, own);
    const float scale = target_mass * confidence_ / kExpUnit;
    for (int i = 0; i < length; i += kLanes) {
      store(weights + i, max(load_floats(weights + i) - load_floats(own + i) * scale, Floats{}));
    }
  }

 private:
  bool is_certain() const { return !(confidence_ > 0); }

  static Softmax softmax_of(const SettleDraftsCall& call, int64_t position, int64_t index) {
    const Redrawing settings = call.settings(position);
    const int64_t drafted = position / call.draft_ids.run * call.draft_ids.length + index;
    const float cutoff = call.draft_cutoff ? call.draft_cutoff[position].real(index) : -kInfinity;
    Softmax softmax({call.draft_logits.tensor, drafted, {call, position}}, settings.temperature,
                    settings.softcap, cutoff);
    softmax.weigher.set_peak(call.draft_peak[position].real(index));
    return softmax;
  }

  int64_t draft_;
  float confidence_;
  Softmax softmax_;
};

int64_t draw(const Softmax& target, const TileSummaries& tiles, Random& random) {
  const int tile = choose(tiles.masses, target.logits.tiles(), 1, random);
  const int index = tile < 0 ? -1 : draw_within(target, tile, random);
  return index < 0 ? greedy_id(target) : int64_t{tile} * kTile + index;
}

// A draw from the excess by one whole pass, or -1 if there is no excess.
int64_t draw_excess(const Softmax& target, const Drafter& drafter, Random& random) {
  alignas(64) float excess[kTile];
  int64_t drawn = -1;
  double total = 0;
  for (int tile = 0; tile < target.logits.tiles(); ++tile) {
    const int length = target.weigh(tile, excess);
    drafter.subtract(tile, length, target.mass, excess);
    Floats sums = {};
    for (int i = 0; i < length; i += kLanes) {
      sums += load_floats(excess + i);
    }
    const double mass = reduce_sum(sums);
    if (random.uniform() * (total += mass) < mass) {
      drawn = int64_t{tile} * kTile + choose(excess, length, 1, random);
    }
  }
  return drawn;
}

int64_t settle(const SettleDraftsCall& call, int64_t position) {
  Softmax target = Softmax::of(call, position);
  if (!call.keys || !(target.temperature > 0)) {
    target.scan<false>();
    return target.is_usable() ? greedy_id(target) : -1;
  }
  const TileSummaries tiles(target, call.scratch);
  if (!target.is_usable()) {
    return -1;
  }
  Random random(load<uint64_t>(call.keys.at<uint32_t>(position)), position % call.keys.run);
  const int64_t index = position % call.draft_ids.run;
  const int64_t draft =
      index < call.draft_ids.length ? call.draft_ids[position].integer(index) : -1;
  if (draft < 0 || draft >= target.logits.vocab()) {
    return draw(target, tiles, random);
  }

  const Drafter drafter(call, position, index, draft);
  const auto probability = [&](int64_t id) {
    return target.weigher.weight(target.logits.at(id)) / target.mass;
  };
  if (random.uniform() * drafter.probability(draft) < probability(draft)) {
    return draft;
  }
  // An attempt succeeds as often as a draft is rejected, so a position needs one on average.
  for (int attempt = 0; attempt < call.settings(position).attempts; ++attempt) {
    const int64_t id = draw(target, tiles, random);
    if (random.uniform() * probability(id) >= drafter.probability(id)) {
      return id;
    }
  }
  const int64_t id = draw_excess(target, drafter, random);
  return id < 0 ? draw(target, tiles, random) : id;
}

}  // namespace

void settle_drafts(const SettleDraftsCall& call) {
  for (int64_t position = call.begin; position < call.end; ++position) {
    *call.token_ids.at<int32_t>(position) = settle(call, position);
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
    *call.lengths.at<int32_t>(row) = last + (ids[last] >= 0);
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
