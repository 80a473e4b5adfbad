// The log-probabilities of a few tokens.
#include "draws.h"
#include "filters.h"
#include "quickselect.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

// In float64 and from the logit itself, since a weight far in the tail is 0.
class Logprobs {
 public:
  explicit Logprobs(const Softmax& softmax)
      : softcap_(softmax.weigher.softcap()),
        temperature_(softmax.temperature > 0 ? softmax.temperature : 1),
        lowest_(softmax.weigher.cutoff()),
        best_(capped(softmax.peak)),
        log_mass_(softmax.is_usable() ? __builtin_log(max<double>(softmax.mass / kExpUnit, 1))
                                      : kNan) {}

  float of(float logit) const {
    return (logit >= lowest_ ? (capped(logit) - best_) / temperature_ : -kInfinity) - log_mass_;
  }

 private:
  double capped(float logit) const {
    return softcap_ ? softcap_ * __builtin_tanh(logit / softcap_) : logit;
  }

  double softcap_, temperature_;
  float lowest_;
  double best_, log_mass_;
};

// The best tokens so far, in order. Tokens arrive by rising id, so an equal one goes behind.
struct Leaderboard {
  int32_t* ids;
  float* logits;
  int capacity;
  float floor;  // what a token needs to enter
  int size = 0;

  void offer(int32_t id, float logit) {
    if (!(logit >= floor)) {
      return;
    }
    size += size < capacity;
    int place = size - 1;
    for (; place > 0 && logits[place - 1] < logit; --place) {
      ids[place] = ids[place - 1];
      logits[place] = logits[place - 1];
    }
    ids[place] = id;
    logits[place] = logit;
    if (size == capacity) {
      const float last = logits[size - 1];
      floor = last == kInfinity ? kNan : __builtin_nextafterf(last, kInfinity);
    }
  }
};

// The nth highest of the tiles' highest logits, which n tokens are known to reach.
float known_floor(float* highs, int tiles, int count) {
  float* work = highs + tiles + kLanes;
  const List finite =
      List(highs, highs + tiles).filter([](Floats x) { return x > -kInfinity; }, work);
  return finite.size >= count ? highest_reaching(finite, count, kByCount, work) : -kInfinity;
}

void fill(Leaderboard& board, const Logits& logits, const float* highs) {
  for (int tile = 0; tile < logits.tiles(); ++tile) {
    if (highs[tile] >= board.floor) {
      logits.visit(tile, [&](const auto* values, int length) {
        for (int i = 0; i < length; i += 2 * kLanes) {
          const Pair x = load_unordered(values + i);
          if (any(max(x.first, x.second) >= board.floor)) {
            for (int j = i; j < i + 2 * kLanes; ++j) {
              board.offer(tile * kTile + j, to_float(values[j]));
            }
          }
        }
      });
    }
  }
}

// Lists the best tokens of a softmax that has been scanned. An unusable one lists `blank`.
template <typename Call>
void list_leaders(const Call& call, int64_t position, const Softmax& softmax, float* highs,
                  int blank) {
  const int count = call.ids.length;
  Leaderboard board{call.ids.template at<int32_t>(position),
                    call.leading_logits.template at<float>(position), count,
                    softmax.weigher.cutoff()};
  const bool usable = softmax.is_usable();
  if (usable) {
    board.floor = max(board.floor, known_floor(highs, softmax.logits.tiles(), count));
    fill(board, softmax.logits, highs);
  }
  const Logprobs logprobs(softmax);
  for (int place = 0; place < count; ++place) {
    if (place >= board.size) {
      board.ids[place] = usable ? -1 : blank;
      board.logits[place] = usable ? -kInfinity : softmax.peak;
    }
    call.logprobs.template at<float>(position)[place] = logprobs.of(board.logits[place]);
  }
}

// The draw of `tempered`, from a scan of the same logits at temperature 1 and with no cutoff. That
// bounds each tile's mass, so only a few are summed again.
int64_t draw_tempered(Softmax& tempered, const Softmax& own, const TileSummaries& tiles,
                      Random& random) {
  tempered.resume(own.peak, own.peak_tile);
  for (int tile = 0; tile < own.logits.tiles(); ++tile) {
    // The tile's mass in units of its best weight, and by Hoelder's inequality its most when hot.
    const float best = own.weigher.weight(tiles.highs[tile]);
    float tokens = best > 1e-20f ? tiles.masses[tile] / best : kTile;
    if (tempered.temperature > 1) {
      tokens = kTile * __builtin_powf(tokens / kTile, 1 / tempered.temperature);
    }
    tiles.masses[tile] = 1.01f * tokens * tempered.weigher.weight(tiles.highs[tile]);
  }
  const auto mass_of = [&](int tile) {
    return tempered.logits.visit(tile, [&](const auto* values, int length) {
      return tempered.weigher.sum(values, length, range_of(values, length)).mass;
    });
  };
  return draw_token(tempered, tiles.masses, mass_of, random);
}

void sample(const SampleTokensCall& call, int64_t position) {
  const Reporting settings = call.settings(position);
  Softmax drawn = Softmax::of(call, position);
  Softmax own({call.logits.tensor, position, {}, 0}, 1, settings.softcap, -kInfinity);
  const float temperature = drawn.temperature;
  const bool is_plain = !drawn.logits.is_edited() && temperature >= 0;
  // The distribution that is scanned first, and the one whose log-probabilities are reported.
  Softmax& scanned = is_plain && !settings.processed ? own : drawn;
  Softmax& shown = settings.processed ? drawn : own;

  const TileSummaries tiles(scanned, call.scratch);
  int64_t id = -1;
  const bool is_usable = scanned.is_usable() && scanned.peak >= drawn.weigher.cutoff();
  if (is_usable && call.keys && temperature > 0) {
    Random random = random_for(call, position);
    id = &scanned == &drawn ? draw_token(scanned, tiles.masses, random)
                            : draw_tempered(drawn, own, tiles, random);
  } else if (is_usable) {
    id = greedy_id(scanned);
  }
  if (id >= 0 && &shown != &scanned) {
    shown.scan(tiles.highs);
  }
  // Where nothing can be drawn, an unusable softmax is what gets reported.
  const Softmax& reported = id < 0 ? drawn : shown;
  *call.sampled_ids.at<int32_t>(position) = id;
  *call.sampled_logprobs.at<float>(position) = Logprobs(reported).of(reported.logits.at(id));
  if (settings.count) {
    list_leaders(call, position, reported, tiles.highs, -1);
  } else {  // The lists are one entry long, and mean nothing.
    *call.ids.at<int32_t>(position) = -1;
    *call.logprobs.at<float>(position) = *call.leading_logits.at<float>(position) = kNan;
  }
}

// The mass of every token but the best, whose own weight would round a small one away.
float rival_mass(const Softmax& softmax, const float* tile_masses) {
  float weights[kTile];
  const int length = softmax.weigh(softmax.peak_tile, weights);
  weights[greedy_id(softmax) % kTile] = 0;
  Floats beside = {};
  for (int i = 0; i < length; i += kLanes) {
    beside += load_floats(weights + i);
  }
  double mass = reduce_sum(beside);
  for (int tile = 0; tile < softmax.logits.tiles(); ++tile) {
    mass += tile == softmax.peak_tile ? 0 : tile_masses[tile];
  }
  return mass / kExpUnit;
}

}  // namespace

void top_tokens(const TopTokensCall& call) {
  float* highs = static_cast<float*>(call.scratch);
  for (int64_t position = call.begin; position < call.end; ++position) {
    Softmax softmax = Softmax::of(call, position);
    softmax.scan(highs);
    list_leaders(call, position, softmax, highs, 0);
  }
}

void leaders_and_cutoff(const LeadersAndCutoffCall& call) {
  float* scratch = static_cast<float*>(call.scratch);
  for (int64_t position = call.begin; position < call.end; ++position) {
    const FilteredLeaders settings = call.settings(position);
    Softmax softmax = Softmax::of(call, position);
    write_cutoffs(load<Filters>(&settings), softmax, scratch, call.least_kept.at<float>(position),
                  call.unfiltered.at<float>(position));
    softmax.scan(scratch);
    list_leaders(call, position, softmax, scratch, 0);
  }
}

void sample_tokens(const SampleTokensCall& call) {
  for (int64_t position = call.begin; position < call.end; ++position) {
    sample(call, position);
  }
}

void token_logprobs(const TokenLogprobsCall& call) {
  for (int64_t position = call.begin; position < call.end; ++position) {
    const Values ids = call.token_ids[position];
    const auto is_ignored = [&](int64_t i) {
      return call.ignore_index && ids.integer(i) == call.ignore_index[0].integer();
    };
    bool is_wanted = false;
    for (int64_t i = 0; i < call.token_ids.length; ++i) {
      is_wanted |= !is_ignored(i);
    }
    // Without a scan it stays unusable.
    Softmax softmax = Softmax::of(call, position);
    const float* masses = is_wanted ? TileSummaries(softmax, call.scratch).masses : nullptr;
    const Logprobs logprobs(softmax);
    for (int64_t i = 0; i < call.token_ids.length; ++i) {
      call.logprobs.at<float>(position)[i] =
          is_ignored(i) ? 0 : logprobs.of(softmax.logits.at(ids.integer(i)));
    }
    *call.peak.at<float>(position) = softmax.peak;
    *call.rivals.at<float>(position) = softmax.is_usable() ? rival_mass(softmax, masses) : kNan;
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
