// Filters become marks on tokens and one cutoff per position.
#include "census.h"
#include "cutoff_search.h"
#include "kernels.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

// Counting is scalar work, and AVX-512 searches about as fast even on flat logits.
#if USE_AVX512
constexpr bool kCensusPays = false;
#else
constexpr bool kCensusPays = true;
#endif

// The lowest logit whose probability is at least min_p times the best one's.
float min_p_cutoff(const Scoring& settings, const Softmax& softmax) {
  if (settings.min_p == 1) {
    return softmax.peak;
  }
  const double drop =
      (softmax.temperature > 0 ? softmax.temperature : 1) * __builtin_log(settings.min_p);
  if (!settings.softcap) {
    return softmax.peak + drop;
  }
  const double cap = settings.softcap;
  return cap * __builtin_atanh(max(__builtin_tanh(softmax.peak / cap) + drop / cap, -1.0));
}

// The cutoff of top_k and top_p. It leaves the softmax with its peak.
float rank_cutoff(const Scoring& settings, Softmax& softmax, float* scratch) {
  if (settings.top_k) {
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

float cutoff_of(const Scoring& settings, Softmax softmax, float* scratch) {
  const float cutoff = rank_cutoff(settings, softmax, scratch);
  if (!softmax.is_usable()) {
    return -kInfinity;
  }
  return min(settings.min_p ? max(cutoff, min_p_cutoff(settings, softmax)) : cutoff, softmax.peak);
}

void mark(uint32_t* marks, int vocab, Values ids, int64_t count, Mark kind) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = ids.integer(i);
    if (id >= 0 && id < vocab) {
      marks[id / kMarksPerWord] |= static_cast<uint32_t>(kind) << id % kMarksPerWord * 2;
    }
  }
}

}  // namespace

void mark_tokens(const Task& task) {
  const int vocab = settings_of<Scoring>(task).vocab;
  const Tensor &recent = task.inputs[0], &suppressed = task.inputs[1];
  for (int64_t row = task.begin; row < task.end; ++row) {
    uint32_t* marks = row_of<uint32_t>(task.outputs[0], row);
    __builtin_memset(marks, 0, columns(task.outputs[0]) * sizeof(uint32_t));
    mark(marks, vocab, Values(recent, row), columns(recent), kRepeated);
    mark(marks, vocab, Values(suppressed), suppressed.size, kSuppressed);
  }
}

void find_cutoff(const Task& task) {
  const auto settings = settings_of<Scoring>(task);
  for (int64_t position = task.begin; position < task.end; ++position) {
    element<float>(task.outputs[0], position) =
        cutoff_of(settings, Softmax(task, position), static_cast<float*>(task.scratch));
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
