#include "contract.h"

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
  *static_cast<uint32_t*>(task.outputs[0].data) = reduce_max(seen[0] | seen[1] | seen[2] | seen[3]);
}

}  // namespace

extern const Kernel kKernels[] = {
    MLX_COMMIT_KERNELS  //
    {.name = "read_once", .run = read_once, .unit = Unit::kRow, .grain = INT64_MAX},
    {},
};

}  // namespace mlx_commit::MLX_COMMIT_ISA
