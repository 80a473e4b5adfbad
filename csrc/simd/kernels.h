// The kernels. Each computes what its namesake in mlx_commit/backends/fallback does.
#pragma once

#include "values.h"

namespace mlx_commit::MLX_COMMIT_ISA {

void commit_confidence(const Task& task);

void prefix_lengths(const Task& task);
void stop_lengths(const Task& task);
void bounded_lengths(const Task& task);
void commit_reasons(const Task& task);

void select_lengths(const Task& task);
void commit_step(const Task& task);

void mark_tokens(const Task& task);
void find_cutoff(const Task& task);
void token_stats(const Task& task);
void token_probabilities(const Task& task);
void top_two_margin(const Task& task);

void accept_threshold(const Task& task);
void accept_ranked(const Task& task);
void accept_draft(const Task& task);

// The body of commit_confidence, which commit_step shares so that the two agree to the bit.
void fuse_confidence(const Confidence& settings, Values confidence, Values entropy, int64_t begin,
                     int64_t end, float* fused);

}  // namespace mlx_commit::MLX_COMMIT_ISA
