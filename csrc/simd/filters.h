// Filters become one cutoff for each position.
#pragma once

#include "softmax.h"

namespace mlx_commit::MLX_COMMIT_ISA {

// Writes a position's two cutoffs. The softmax has not been scanned.
void write_cutoffs(const Filters& settings, const Softmax& softmax, float* scratch,
                   float* least_kept, float* unfiltered);

}  // namespace mlx_commit::MLX_COMMIT_ISA
