// The body of commit_confidence, which commit_step shares so that the two agree to the bit.
#pragma once

#include "contract.h"

namespace mlx_commit::MLX_COMMIT_ISA {

void fuse_confidence(Confidence settings, Values confidence, Values entropy, int64_t size,
                     float* fused);

}  // namespace mlx_commit::MLX_COMMIT_ISA
