#include "confidence.h"
#include "lengths.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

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
template <typename Call, typename JumpFailure>
Commit decide(const Call& call, const Selection& settings, int64_t row, Values normal_failure,
              JumpFailure jump_failure, const bool* valid) {
  const int64_t canvas = call.sampled_ids.length;
  const int64_t limit = allowance(call.remaining[row], canvas);
  const Values sampled = call.sampled_ids[row], greedy = call.greedy_ids[row];
  const StopIds stops(call.stop_ids, row);
  const bool active = !call.active || call.active[row].integer();
  const int64_t normal = through_first_stop(
      sampled, affordable(normal_failure, valid, limit, settings.failure_budget), stops);

  int64_t ponder = call.ponder[row].integer(), stagnation = call.stagnation[row].integer();
  bool jumps = false;
  if (active && normal == 0) {
    ponder += ponder < INT64_MAX;
    stagnation += stagnation < INT64_MAX;
    const auto measure = [&] {
      return progress(call.previous_failure[row], normal_failure, valid, canvas,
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
        greedy, affordable(jump_failure(), valid, limit, settings.jump_budget), stops);
  }
  const Commit commit{length, jumps && length > 0, jumps ? greedy : sampled};
  const bool resets = normal > 0 || length > 0;
  call.normal_lengths[row].set_integer(0, normal);
  call.commit_lengths[row].set_integer(0, length);
  call.commit_ids[row].copy_integers(commit.token_ids, canvas);
  call.jump_rows[row].set_integer(0, commit.jumped);
  call.next_ponder[row].set_integer(0, resets ? 0 : ponder);
  call.next_stagnation[row].set_integer(0, resets ? 0 : stagnation);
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

void select_lengths(const SelectLengthsCall& call) {
  for (int64_t row = call.begin; row < call.end; ++row) {
    const auto jump_failure = [&] { return call.jump_failure[row]; };
    decide(call, call.settings(row), row, call.normal_failure[row], jump_failure,
           call.valid_mask.at<bool>(row));
  }
}

void commit_step(const CommitStepCall& call) {
  const int64_t canvas = call.sampled_ids.length;
  float* jump_rates = static_cast<float*>(call.scratch);
  bool* usable_and_valid = reinterpret_cast<bool*>(jump_rates + canvas);

  for (int64_t row = call.begin; row < call.end; ++row) {
    const Policy settings = call.settings(row);
    const Values sampled = call.sampled_confidence[row], greedy = call.greedy_confidence[row],
                 entropy = call.entropy[row];
    float* rates = call.next_failure.at<float>(row);
    fuse_confidence(settings.confidence, sampled, entropy, canvas, rates);

    const bool* valid = call.valid_mask.at<bool>(row);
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
      fuse_confidence(settings.confidence, greedy, entropy, canvas, jump_rates);
      return Values(jump_rates);
    };
    const Commit commit = decide(call, settings.selection, row, Values(rates), jump_failure, valid);
    *call.reasons.at<int32_t>(row) =
        reason_for(commit.length, commit.jumped, commit.token_ids, canvas, {call.stop_ids, row});

    const int64_t kept = canvas - commit.length;
    __builtin_memmove(rates, rates + commit.length, kept * sizeof(float));
    for (int64_t i = kept; i < canvas; ++i) {
      rates[i] = 1;
    }
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
