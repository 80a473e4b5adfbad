#include "confidence.h"

#include "elementary.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

ALWAYS_INLINE Floats clip(Floats x, const Confidence& settings) {
  return min(max(x, splat(settings.floor)), splat(settings.ceiling));
}

ALWAYS_INLINE Floats log_odds_of(const Confidence& settings, float log_top_k, Floats p,
                                 Floats entropy) {
  p = clip(is_nan(p) ? splat(0.5f) : p, settings);
  entropy = min(max(entropy, Floats{}), splat(FLT_MAX));
  const Floats rest = 1.0f - p;
  const Floats log_p = log(p);
  const Floats log_rest = log(rest);

  Floats excess = max(entropy + fma(p, log_p, rest * log_rest), Floats{});
  if (settings.top_k > 0) {
    excess = min(excess, rest * log_top_k);
  }
  if (settings.min_p > 0) {
    const Floats rivals = rest / max(settings.min_p * p, splat(1e-6f));
    excess = min(excess, rest * log(max(rivals, splat(1))));
  }
  return log_p - log_rest + settings.bias - settings.entropy_weight * excess;
}

ALWAYS_INLINE Floats confidence_of(const Confidence& settings, Floats log_odds) {
  const Floats sigmoid = 1.0f / (1.0f + exp(-log_odds));
  const Floats fused =
      clip(settings.power == 2 ? sigmoid * sigmoid : exp(settings.power * log(sigmoid)), settings);
  return settings.complement ? 1.0f - fused : fused;
}

}  // namespace

void fuse_confidence(Confidence settings, Values confidence, Values entropy, int64_t size,
                     float* fused) {
  const float log_top_k = settings.top_k > 0 ? __builtin_logf(settings.top_k) : 0;
  float p_buffer[Values::kChunk], entropy_buffer[Values::kChunk], results[Values::kChunk];
  for (int64_t start = 0; start < size; start += Values::kChunk) {
    const int count = min<int64_t>(Values::kChunk, size - start);
    const float* p = confidence.floats(start, count, p_buffer);
    const float* h = entropy.floats(start, count, entropy_buffer);
    // Two short loops overlap their iterations better than one long chain does.
    for (int i = 0; i < count; i += kLanes) {
      store(results + i, log_odds_of(settings, log_top_k, load_floats(p + i), load_floats(h + i)));
    }
    for (int i = 0; i < count; i += kLanes) {
      Floats result = confidence_of(settings, load_floats(results + i));
      if (settings.keep_nan) {
        result = is_nan(load_floats(p + i)) | is_nan(load_floats(h + i)) ? splat(kNan) : result;
      }
      store(results + i, result);
    }
    __builtin_memcpy(fused + start, results, count * sizeof(float));
  }
}

void commit_confidence(const CommitConfidenceCall& call) {
  const int64_t first = call.begin;
  fuse_confidence(call.settings(first), call.confidence[first], call.entropy[first],
                  call.end - first, call.fused.at<float>(first));
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
