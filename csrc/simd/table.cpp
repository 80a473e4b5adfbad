#include "kernels.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

// The floor that benchmarks compare with: look at every byte of a contiguous array once.
void read_once(const Task& task) {
  const Tensor& array = task.inputs[0];
  const char* data = static_cast<const char*>(array.data);
  const int64_t bytes = array.size * kTypeBytes[static_cast<int>(array.type)];
  Words seen[4] = {};
  for (int64_t i = 0; i + int64_t{sizeof(seen)} <= bytes; i += sizeof(seen)) {
    for (int part = 0; part < 4; ++part) {
      seen[part] |= load<Words>(data + i + part * sizeof(Words));
    }
  }
  element<uint32_t>(task.outputs[0], 0) = reduce_max(seen[0] | seen[1] | seen[2] | seen[3]);
}

// Each is about 100 microseconds of work.
constexpr int64_t kLogits = 1 << 19;
constexpr int64_t kLight = 1 << 18;
constexpr int64_t kHeavy = 1 << 15;

}  // namespace

extern const Kernel kKernels[] = {
    {"commit_confidence", commit_confidence, Split::kElements, kHeavy, 0},
    {"prefix_lengths", prefix_lengths, Split::kRows, kLight, 0},
    {"stop_lengths", stop_lengths, Split::kRows, kLight, 0},
    {"bounded_lengths", bounded_lengths, Split::kRows, kLight, 0},
    {"commit_reasons", commit_reasons, Split::kRows, kLight, 0},
    {"select_lengths", select_lengths, Split::kRows, kLight, 0},
    {"commit_step", commit_step, Split::kRows, kHeavy, sizeof(float) + sizeof(bool)},
    {"mark_tokens", mark_tokens, Split::kRows, kLight, 0},
    {"find_cutoff", find_cutoff, Split::kPositions, kLogits, 2 * sizeof(float) + 1},
    {"token_stats", token_stats, Split::kPositions, kLogits, 0},
    {"token_probabilities", token_probabilities, Split::kPositions, kLight, 0},
    {"top_two_margin", top_two_margin, Split::kPositions, kLogits, 0},
    {"accept_threshold", accept_threshold, Split::kRows, kLight, 0},
    {"accept_ranked", accept_ranked, Split::kRows, kHeavy, sizeof(uint64_t)},
    {"accept_draft", accept_draft, Split::kRows, kLight, 0},
    {"read_once", read_once, Split::kRows, INT64_MAX, 0},
    {},
};

}  // namespace mlx_commit::MLX_COMMIT_ISA
