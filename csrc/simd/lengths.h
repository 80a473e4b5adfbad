// Prefixes of one row of a canvas.
#pragma once

#include "contract.h"

namespace mlx_commit::MLX_COMMIT_ISA {

// Risk is added left to right in float32: another order rounds to other decisions.
inline int64_t affordable(Values failure_rate, const bool* valid, int64_t limit, float budget) {
  float risk = 0;
  for (int64_t i = 0; i < limit; ++i) {
    risk += min(1.0f, max(0.0f, failure_rate.real(i)));  // In this order a NaN comes through.
    if (!(risk < budget) || (valid && !valid[i])) {
      return i;
    }
  }
  return limit;
}

// The column of the first stop token among the first `limit`, or `limit`.
inline int64_t first_stop(Values token_ids, int64_t limit, StopIds stops) {
  for (int64_t i = 0; stops.count && i < limit; ++i) {
    if (stops.contain(token_ids.integer(i))) {
      return i;
    }
  }
  return limit;
}

inline int64_t through_first_stop(Values token_ids, int64_t length, StopIds stops) {
  return min(first_stop(token_ids, length, stops) + 1, length);
}

// The most that a row may commit.
inline int64_t allowance(Values remaining, int64_t canvas) {
  return remaining ? min(max<int64_t>(remaining.integer(), 0), canvas) : canvas;
}

inline int reason_for(int64_t length, bool jumped, Values token_ids, int64_t canvas,
                      StopIds stops) {
  if (length <= 0) {
    return kNoCommit;
  }
  const int64_t covered = min(length, canvas);
  if (first_stop(token_ids, covered, stops) < covered) {
    return kTerminalCommit;
  }
  return jumped ? kForcedJump : kNormalCommit;
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
