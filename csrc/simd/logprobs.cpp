// The log-probabilities of a few tokens.
#include "quickselect.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

// In float64 and from the logit itself, since a weight far in the tail is 0.
class Logprobs {
 public:
  Logprobs(const Softmax& softmax, float softcap)
      : softcap_(softcap),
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

}  // namespace

void top_tokens(const TopTokensCall& call) {
  float* highs = static_cast<float*>(call.scratch);
  for (int64_t position = call.begin; position < call.end; ++position) {
    const Leaders settings = call.settings(position);
    Softmax softmax = Softmax::of(call, position);
    softmax.scan(highs);
    Leaderboard board{call.ids.at<int32_t>(position), call.leading_logits.at<float>(position),
                      settings.count, softmax.weigher.cutoff()};
    const bool usable = softmax.is_usable();
    if (usable) {
      board.floor = max(board.floor, known_floor(highs, softmax.logits.tiles(), settings.count));
      fill(board, softmax.logits, highs);
    }

    const Logprobs logprobs(softmax, settings.softcap);
    for (int place = 0; place < settings.count; ++place) {
      if (place >= board.size) {
        board.ids[place] = usable ? -1 : 0;
        board.logits[place] = usable ? -kInfinity : softmax.peak;
      }
      call.logprobs.at<float>(position)[place] = logprobs.of(board.logits[place]);
    }
  }
}

void token_logprobs(const TokenLogprobsCall& call) {
  for (int64_t position = call.begin; position < call.end; ++position) {
    Softmax softmax = Softmax::of(call, position);
    softmax.scan();
    const Logprobs logprobs(softmax, call.settings(position).softcap);
    for (int64_t i = 0; i < call.token_ids.length; ++i) {
      call.logprobs.at<float>(position)[i] =
          logprobs.of(softmax.logits.at(call.token_ids[position].integer(i)));
    }
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
