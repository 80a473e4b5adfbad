#include "filters.h"

#include "census.h"
#include "cutoff_search.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

// Counting is scalar work, and AVX-512 searches about as fast even on flat logits.
#if USE_AVX512
constexpr bool kCensusPays = false;
#else
constexpr bool kCensusPays = true;
#endif

// The cutoff of top_k and top_p. It leaves the softmax with its peak.
float rank_cutoff(const Filters& settings, Softmax& softmax, float* scratch) {
  if (settings.top_k && settings.top_k < softmax.logits.vocab()) {
    return CutoffSearch(softmax, scratch).top_k(settings.top_k, settings.top_p);
  }
  if (settings.top_p == 1) {
    softmax.scan<false>();
    return -kInfinity;
  }

  // A small vocabulary repays no census, and its scratch would not hold one.
  const Logits& logits = softmax.logits;
  if (kCensusPays && logits.plain_bfloats() && logits.vocab() >= Census::kPatterns / 2) {
    Census census(logits.plain_bfloats(), logits.vocab(), scratch);
    softmax.weigher.set_peak(softmax.peak = census.peak());
    return softmax.is_usable() ? census.top_p(softmax.weigher, settings.top_p) : -kInfinity;
  }
  return CutoffSearch(softmax, scratch).top_p(settings.top_p);
}

float cutoff_of(const Filters& settings, Softmax softmax, float* scratch) {
  const float cutoff = rank_cutoff(settings, softmax, scratch);
  if (!softmax.is_usable()) {
    return -kInfinity;
  }
  return min(max(cutoff, softmax.min_p_cutoff(settings.min_p)), softmax.peak);
}

}  // namespace

void write_cutoffs(const Filters& settings, const Softmax& softmax, float* scratch,
                   float* least_kept, float* unfiltered) {
  const bool is_valid = settings.top_k >= 0 && settings.top_p >= FLT_MIN && settings.top_p <= 1 &&
                        settings.min_p >= 0 && settings.min_p <= 1;
  const bool is_on = settings.top_k || settings.top_p < 1 || settings.min_p;
  *unfiltered = is_valid ? -kInfinity : kNan;
  *least_kept = is_valid && is_on ? cutoff_of(settings, softmax, scratch) : *unfiltered;
}

void find_cutoff(const FindCutoffCall& call) {
  for (int64_t position = call.begin; position < call.end; ++position) {
    write_cutoffs(call.settings(position), Softmax::of(call, position),
                  static_cast<float*>(call.scratch), call.least_kept.at<float>(position),
                  call.unfiltered.at<float>(position));
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
