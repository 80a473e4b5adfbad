#include "lengths.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

// Like through_first_stop, for any length and any numbering of the columns.
int64_t cut_at_stop(Values token_ids, int64_t canvas, int64_t length, StopIds stops,
                    Values positions) {
  int64_t earliest = canvas;
  if (positions) {
    for (int64_t i = 0; i < canvas; ++i) {
      if (stops.contain(token_ids.integer(i))) {
        earliest = min(earliest, positions.integer(i));
      }
    }
  } else {
    earliest = first_stop(token_ids, min(length, canvas), stops);
  }
  return earliest < min(length, canvas) ? earliest + 1 : length;
}

}  // namespace

void prefix_lengths(const PrefixLengthsCall& call) {
  for (int64_t row = call.begin; row < call.end; ++row) {
    *call.commit_lengths.at<int32_t>(row) =
        affordable(call.failure_rate[row], call.valid_mask.at<bool>(row), call.failure_rate.length,
                   call.settings(row).failure_budget);
  }
}

void stop_lengths(const StopLengthsCall& call) {
  for (int64_t row = call.begin; row < call.end; ++row) {
    call.commit_lengths[row].set_integer(
        0, cut_at_stop(call.token_ids[row], call.token_ids.length, call.lengths[row].integer(),
                       {call.stop_ids, row}, call.positions[row]));
  }
}

void bounded_lengths(const BoundedLengthsCall& call) {
  const int64_t canvas = call.token_ids.length;
  for (int64_t row = call.begin; row < call.end; ++row) {
    const int64_t length =
        affordable(call.failure_rate[row], call.valid_mask.at<bool>(row),
                   allowance(call.remaining[row], canvas), call.settings(row).failure_budget);
    call.commit_lengths[row].set_integer(0, cut_at_stop(call.token_ids[row], canvas, length,
                                                        {call.stop_ids, row}, call.positions[row]));
  }
}

void commit_reasons(const CommitReasonsCall& call) {
  for (int64_t row = call.begin; row < call.end; ++row) {
    const bool jumped = call.jump_rows && call.jump_rows[row].integer();
    *call.reasons.at<int32_t>(row) =
        reason_for(call.lengths[row].integer(), jumped, call.token_ids[row], call.token_ids.length,
                   {call.stop_ids, row});
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
