// The kernels that write a value for every token: its probability, or its logit's gradient.
#include "softmax.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

template <typename Function>
void with_row(const Operand& output, int64_t position, Function function) {
  if (output.tensor.type == Type::kBfloat16) {
    function(output.at<Bfloat>(position));
  } else if (output.tensor.type == Type::kFloat16) {
    function(output.at<Half>(position));
  } else {
    function(output.at<float>(position));
  }
}

template <typename T>
T rounded(float value) {
  T lanes[kLanes];
  store_rounded(lanes, splat(value));
  return lanes[0];
}

template <typename T>
void fill(T* row, int64_t vocab, float value) {
  const T each = rounded<T>(value);
  for (int64_t i = 0; i < vocab; ++i) {
    row[i] = each;
  }
}

// Writes value_of(logits, their weights). The row may be the logits' own memory.
template <typename T, typename ValueOf>
void write_row(const Logits& logits, const Weigher& weigher, T* row, const ValueOf value_of) {
  for (int tile = 0; tile < logits.tiles(); ++tile) {
    T* destination = row + int64_t{tile} * kTile;
    const int wanted = min<int64_t>(kTile, row + logits.vocab() - destination);
    T padded[kTile];
    logits.visit(tile, [&]<typename From>(const From* values, int length) {
      T* to = wanted == length ? destination : padded;
      weigher.with_function([=](auto weigh) {
        const auto of = [=](Floats x) { return value_of(x, weigh(x).weight); };
        for (int i = 0; i < length; i += 2 * kLanes) {
          prefetch_next_tile(values + i);
          if constexpr (std::is_same_v<From, Bfloat> && std::is_same_v<T, Bfloat>) {
            const Pair x = load_unordered(values + i);
            store_unordered(to + i, {of(x.first), of(x.second)});
          } else {
            store_rounded(to + i, of(load_floats(values + i)));
            store_rounded(to + i + kLanes, of(load_floats(values + i + kLanes)));
          }
        }
      });
      if (to == padded) {
        __builtin_memcpy(destination, padded, wanted * sizeof(T));
      }
    });
  }
}

// 1 - tanh^2, in a form that keeps its precision where the softcap is nearly flat.
ALWAYS_INLINE Floats cap_slope(Floats x, float inverse_cap) {
  const Floats e = exp(abs(x) * (-2 * inverse_cap));
  return 4.0f * e / ((1.0f + e) * (1.0f + e));
}

template <typename T>
void write_gradient(const LogprobsGradientCall& call, int64_t position, T* row) {
  const Scaling settings = call.settings(position);
  const Logits logits(call.logits.tensor, position, {}, 0);
  const Values ids = call.token_ids[position];
  const float* cotangents = call.cotangents.at<float>(position);
  const int count = call.token_ids.length;

  // A token that is ignored or impossible has a constant log-probability, and no say.
  float asked[kMostTopTokens];
  double total = 0;
  for (int i = 0; i < count; ++i) {
    const bool is_ignored = call.ignore_index && ids.integer(i) == call.ignore_index[0].integer();
    asked[i] = is_ignored ? -kInfinity : logits.at(ids.integer(i));
    total += asked[i] == -kInfinity ? 0 : cotangents[i];
  }
  const double rivals = *call.rivals.at<float>(position);
  if (is_nan(rivals) || is_nan(total)) {
    return fill(row, logits.vocab(), total == 0 ? 0 : kNan);
  }

  const float temperature = settings.temperature > 0 ? settings.temperature : 1;
  const float inverse_cap = settings.softcap ? 1 / settings.softcap : 0;
  Weigher weigher(settings.softcap, temperature, -kInfinity);
  weigher.set_peak(*call.peak.at<float>(position));
  const double divisor = (1 + rivals) * temperature;
  const float scale = -total / (divisor * kExpUnit);
  if (total == 0) {
    fill(row, logits.vocab(), 0);
  } else if (weigher.is_capped()) {
    write_row(logits, weigher, row,
              [=](Floats x, Floats weight) { return weight * scale * cap_slope(x, inverse_cap); });
  } else {
    write_row(logits, weigher, row, [=](Floats, Floats weight) { return weight * scale; });
  }

  for (int i = 0; i < count; ++i) {
    if (asked[i] > -kInfinity) {
      double own = 0;
      for (int j = 0; j < count; ++j) {
        own += ids.integer(j) == ids.integer(i) ? cotangents[j] : 0;
      }
      // The others' mass stands for 1 - p, which would cancel.
      const double weight = weigher.weight(asked[i]) / kExpUnit;
      const double pull = own * (rivals + (1 - weight)) - (total - own) * weight;
      row[ids.integer(i)] = rounded<T>(pull / divisor * cap_slope(splat(asked[i]), inverse_cap)[0]);
    }
  }
}

}  // namespace

void token_probabilities(const TokenProbabilitiesCall& call) {
  for (int64_t position = call.begin; position < call.end; ++position) {
    Softmax softmax = Softmax::of(call, position);
    softmax.scan();
    const float mass = softmax.mass;
    with_row(call.probabilities, position, [&](auto* row) {
      if (softmax.is_usable()) {
        write_row(softmax.logits, softmax.weigher, row,
                  [=](Floats, Floats weight) { return weight / mass; });
      } else {
        fill(row, softmax.logits.vocab(), kNan);
      }
    });
  }
}

void logprobs_gradient(const LogprobsGradientCall& call) {
  for (int64_t position = call.begin; position < call.end; ++position) {
    with_row(call.gradient, position, [&](auto* row) { write_gradient(call, position, row); });
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
