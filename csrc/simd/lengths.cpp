#include "lengths.h"

#include "kernels.h"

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

void prefix_lengths(const Task& task) {
  const Tensor &failure_rate = task.inputs[0], &valid = task.inputs[1];
  const float budget = settings_of<Selection>(task).failure_budget;
  for (int64_t row = task.begin; row < task.end; ++row) {
    element<int32_t>(task.outputs[0], row) = affordable(
        Values(failure_rate, row), row_of<bool>(valid, row), columns(failure_rate), budget);
  }
}

void stop_lengths(const Task& task) {
  const Tensor& token_ids = task.inputs[0];
  const Values lengths(task.inputs[1]), positions(task.inputs[3]), result(task.outputs[0]);
  const StopIds stops(task.inputs[2], settings_of<Selection>(task).stop_count);
  for (int64_t row = task.begin; row < task.end; ++row) {
    result.set_integer(row, cut_at_stop(Values(token_ids, row), columns(token_ids),
                                        lengths.integer(row), stops, positions));
  }
}

void bounded_lengths(const Task& task) {
  const auto settings = settings_of<Selection>(task);
  const Tensor &token_ids = task.inputs[0], &failure_rate = task.inputs[1], &valid = task.inputs[4];
  const Values remaining(task.inputs[2]), positions(task.inputs[5]), result(task.outputs[0]);
  const StopIds stops(task.inputs[3], settings.stop_count);
  const int64_t canvas = columns(token_ids);
  for (int64_t row = task.begin; row < task.end; ++row) {
    const int64_t length = affordable(Values(failure_rate, row), row_of<bool>(valid, row),
                                      allowance(remaining, row, canvas), settings.failure_budget);
    result.set_integer(row, cut_at_stop(Values(token_ids, row), canvas, length, stops, positions));
  }
}

void commit_reasons(const Task& task) {
  const Values lengths(task.inputs[0]), jumps(task.inputs[2]);
  const StopIds stops(task.inputs[1], settings_of<Selection>(task).stop_count);
  const Tensor& token_ids = task.inputs[3];
  const int64_t canvas = token_ids.data ? columns(token_ids) : 0;
  for (int64_t row = task.begin; row < task.end; ++row) {
    element<int32_t>(task.outputs[0], row) = reason_for(
        lengths.integer(row), jumps && jumps.integer(row), Values(token_ids, row), canvas, stops);
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
