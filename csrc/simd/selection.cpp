#include "kernels.h"
#include "lengths.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

// The inputs that select_lengths and commit_step both have, in the order that both have them.
struct Rows {
  const Tensor &sampled_ids, &greedy_ids, &previous_failure;
  Values ponder, stagnation;
  StopIds stops;
  Values remaining, active;
  const Tensor& valid_mask;

  Rows(const Tensor* ids, const Tensor* rest, int stop_count)
      : sampled_ids(ids[0]),
        greedy_ids(ids[1]),
        previous_failure(rest[0]),
        ponder(rest[1]),
        stagnation(rest[2]),
        stops(rest[3], stop_count),
        remaining(rest[4]),
        active(rest[5]),
        valid_mask(rest[6]) {}
};

struct Commit {
  int64_t length;
  bool jumped;
  Values token_ids;
};

// A waiting row's mean fall in failure rate, up to one past the previous prefix.
float progress(Values before, Values after, const bool* valid, int64_t canvas, float budget) {
  int64_t valid_count = valid ? 0 : canvas;
  for (int64_t i = 0; valid && i < canvas; ++i) {
    valid_count += valid[i];
  }
  const int64_t frontier = min(affordable(before, valid, canvas, budget) + 1, valid_count);
  float fall = 0, counted = 0;
  for (int64_t i = 0; i < frontier; ++i) {
    const float weight = !valid || valid[i];
    fall += (before.real(i) - after.real(i)) * weight;
    counted += weight;
  }

  // The rest has weight 0, which still lets a NaN or an infinity make the sum NaN.
  Floats beyond = {};
  float before_buffer[Values::kChunk], after_buffer[Values::kChunk];
  for (int64_t start = frontier; start < canvas; start += Values::kChunk) {
    const int count = min<int64_t>(Values::kChunk, canvas - start);
    const float* old_rates = before.floats(start, count, before_buffer);
    const float* new_rates = after.floats(start, count, after_buffer);
    for (int i = 0; i < count; i += kLanes) {
      beyond += (load_floats(old_rates + i) - load_floats(new_rates + i)) * 0.0f;
    }
  }
  return (fall + reduce_sum(beyond)) / max(counted, 1.0f);
}

// Writes a row of the six decision outputs. Few rows jump, so their failure rates come on demand.
template <typename JumpFailure>
Commit decide(const Selection& settings, const Rows& rows, int64_t row, Values normal_failure,
              JumpFailure jump_failure, const bool* valid, const Tensor* outputs) {
  const int64_t canvas = columns(rows.sampled_ids);
  const int64_t limit = allowance(rows.remaining, row, canvas);
  const Values sampled(rows.sampled_ids, row), greedy(rows.greedy_ids, row);
  const bool active = !rows.active || rows.active.integer(row);
  const int64_t normal = through_first_stop(
      sampled, affordable(normal_failure, valid, limit, settings.failure_budget), rows.stops);

  int64_t ponder = rows.ponder.integer(row), stagnation = rows.stagnation.integer(row);
  bool jumps = false;
  if (active && normal == 0) {
    ponder += ponder < INT64_MAX;
    stagnation += stagnation < INT64_MAX;
    const auto measure = [&] {
      return progress(Values(rows.previous_failure, row), normal_failure, valid, canvas,
                      settings.failure_budget);
    };
    if (settings.progress_resets && measure() >= settings.min_progress) {
      stagnation = 0;
    }
    jumps = (settings.max_ponder_steps && ponder >= settings.max_ponder_steps) ||
            (stagnation >= settings.stagnation_threshold &&
             (settings.progress_resets || measure() <= settings.min_progress));
  }

  int64_t length = active ? normal : 0;
  if (jumps) {
    length = through_first_stop(
        greedy, affordable(jump_failure(), valid, limit, settings.jump_budget), rows.stops);
  }
  const Commit commit{length, jumps && length > 0, jumps ? greedy : sampled};
  const bool resets = normal > 0 || length > 0;
  Values(outputs[0]).set_integer(row, normal);
  Values(outputs[1]).set_integer(row, length);
  Values(outputs[2], row).copy_integers(commit.token_ids, canvas);
  element<bool>(outputs[3], row) = commit.jumped;
  element<int32_t>(outputs[4], row) = resets ? 0 : ponder;
  element<int32_t>(outputs[5], row) = resets ? 0 : stagnation;
  return commit;
}

bool has_nan(Values values, int64_t size) {
  Ints found = {};
  float buffer[Values::kChunk];
  for (int64_t start = 0; start < size; start += Values::kChunk) {
    const int count = min<int64_t>(Values::kChunk, size - start);
    const float* chunk = values.floats(start, count, buffer);
    for (int i = 0; i < count; i += kLanes) {
      found |= is_nan(load_floats(chunk + i));
    }
  }
  return any(found);
}

}  // namespace

void select_lengths(const Task& task) {
  const auto settings = settings_of<Selection>(task);
  const Rows rows(task.inputs, task.inputs + 4, settings.stop_count);
  for (int64_t row = task.begin; row < task.end; ++row) {
    const auto jump_failure = [&] { return Values(task.inputs[3], row); };
    decide(settings, rows, row, Values(task.inputs[2], row), jump_failure,
           row_of<bool>(rows.valid_mask, row), task.outputs);
  }
}

void commit_step(const Task& task) {
  const auto settings = settings_of<Step>(task);
  const Rows rows(task.inputs, task.inputs + 5, settings.selection.stop_count);
  const int64_t canvas = columns(rows.sampled_ids);
  float* jump_rates = static_cast<float*>(task.scratch);
  bool* usable_and_valid = reinterpret_cast<bool*>(jump_rates + canvas);

  for (int64_t row = task.begin; row < task.end; ++row) {
    const Values sampled(task.inputs[2], row), greedy(task.inputs[3], row),
        entropy(task.inputs[4], row);
    float* rates = row_of<float>(task.outputs[7], row);
    fuse_confidence(settings.confidence, sampled, entropy, 0, canvas, rates);

    const bool* valid = row_of<bool>(rows.valid_mask, row);
    if (has_nan(sampled, canvas) || has_nan(greedy, canvas) || has_nan(entropy, canvas)) {
      for (int64_t i = 0; i < canvas; ++i) {
        const bool unusable =
            is_nan(sampled.real(i)) || is_nan(greedy.real(i)) || is_nan(entropy.real(i));
        usable_and_valid[i] = !unusable && (!valid || valid[i]);
        rates[i] = unusable ? 1 : rates[i];
      }
      valid = usable_and_valid;
    }

    const auto jump_failure = [&] {
      fuse_confidence(settings.confidence, greedy, entropy, 0, canvas, jump_rates);
      return Values(jump_rates);
    };
    const Commit commit =
        decide(settings.selection, rows, row, Values(rates), jump_failure, valid, task.outputs);
    element<int32_t>(task.outputs[6], row) =
        reason_for(commit.length, commit.jumped, commit.token_ids, canvas, rows.stops);

    const int64_t kept = canvas - commit.length;
    __builtin_memmove(rates, rates + commit.length, kept * sizeof(float));
    for (int64_t i = kept; i < canvas; ++i) {
      rates[i] = 1;
    }
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
