// Written by `make generate` from mlx_commit/contract/. Do not edit.
// clang-format off
#pragma once

#include "values.h"

namespace mlx_commit::MLX_COMMIT_ISA {

enum { kNoCommit = 0, kNormalCommit = 1, kForcedJump = 2, kTerminalCommit = 3 };
enum { kEntropyBound = 0, kFactor = 1, kProduct = 2, kTopK = 3 };
enum { kMaskWord = 32, kAdjustment = 3, kMostTopTokens = 256 };
struct Confidence { float floor; float ceiling; float entropy_weight; float power; float bias; float top_k; float min_p; int keep_nan; int complement; };
struct Selection { float failure_budget; float jump_budget; float min_progress; int stagnation_threshold; int max_ponder_steps; int progress_resets; };
struct Policy { Confidence confidence; Selection selection; };
struct Edits { int vocab; float repetition_penalty; float presence_penalty; float frequency_penalty; };
struct Filters { int vocab; float temperature; float softcap; float min_p; int top_k; float top_p; };
struct Drawing { int vocab; float temperature; float softcap; float min_p; int first_position; };
struct Rounding { int vocab; float temperature; float softcap; float min_p; int output_type; };
struct Scaling { int vocab; float temperature; float softcap; float min_p; };
struct Leaders { int vocab; float temperature; float softcap; float min_p; int count; };
struct FilteredLeaders { int vocab; float temperature; float softcap; float min_p; int top_k; float top_p; int count; };
struct Reporting { int vocab; float temperature; float softcap; float min_p; int count; int processed; };
struct Picking { int vocab; float temperature; float softcap; float min_p; int resolution; };
struct Packing { int bits; int group_size; };
struct Redrawing { int vocab; float temperature; float softcap; float min_p; int attempts; int draft_vocab; float draft_temperature; };
struct Trimming { int max_length; };
struct Cap { float softcap; };
struct Acceptance { int ranking; int ascending; int strict; int at_least_one; float threshold; float factor; int count; };

struct CommitConfidenceCall : Task {
  const Operand confidence{inputs[0], kPosition, units};
  const Operand entropy{inputs[1], kPosition, units};
  const Operand fused{outputs[0], kPosition, units};
  Confidence settings(int64_t unit) const {
    auto settings = load<Confidence>(record);
    return settings;
  }
};
void commit_confidence(const CommitConfidenceCall& call);

struct PrefixLengthsCall : Task {
  const Operand failure_rate{inputs[0], kPosition, units};
  const Operand valid_mask{inputs[1], kPosition, units};
  const Operand commit_lengths{outputs[0], kPosition, units};
  Selection settings(int64_t unit) const {
    auto settings = load<Selection>(record);
    return settings;
  }
};
void prefix_lengths(const PrefixLengthsCall& call);

struct StopLengthsCall : Task {
  const Operand token_ids{inputs[0], kPosition, units};
  const Operand lengths{inputs[1], kRow, units};
  const Operand stop_ids{inputs[2], kRun, units};
  const Operand positions{inputs[3], kShared, units};
  const Operand commit_lengths{outputs[0], kPosition, units};
  Selection settings(int64_t unit) const {
    auto settings = load<Selection>(record);
    return settings;
  }
};
void stop_lengths(const StopLengthsCall& call);

struct BoundedLengthsCall : Task {
  const Operand token_ids{inputs[0], kPosition, units};
  const Operand failure_rate{inputs[1], kPosition, units};
  const Operand remaining{inputs[2], kRow, units};
  const Operand stop_ids{inputs[3], kRun, units};
  const Operand valid_mask{inputs[4], kPosition, units};
  const Operand positions{inputs[5], kShared, units};
  const Operand commit_lengths{outputs[0], kPosition, units};
  Selection settings(int64_t unit) const {
    auto settings = load<Selection>(record);
    return settings;
  }
};
void bounded_lengths(const BoundedLengthsCall& call);

struct SelectLengthsCall : Task {
  const Operand sampled_ids{inputs[0], kPosition, units};
  const Operand greedy_ids{inputs[1], kPosition, units};
  const Operand normal_failure{inputs[2], kPosition, units};
  const Operand jump_failure{inputs[3], kPosition, units};
  const Operand previous_failure{inputs[4], kPosition, units};
  const Operand ponder{inputs[5], kRow, units};
  const Operand stagnation{inputs[6], kRow, units};
  const Operand stop_ids{inputs[7], kRun, units};
  const Operand remaining{inputs[8], kRow, units};
  const Operand active{inputs[9], kRow, units};
  const Operand valid_mask{inputs[10], kPosition, units};
  const Operand normal_lengths{outputs[0], kPosition, units};
  const Operand commit_lengths{outputs[1], kPosition, units};
  const Operand commit_ids{outputs[2], kPosition, units};
  const Operand jump_rows{outputs[3], kPosition, units};
  const Operand next_ponder{outputs[4], kPosition, units};
  const Operand next_stagnation{outputs[5], kPosition, units};
  Selection settings(int64_t unit) const {
    auto settings = load<Selection>(record);
    return settings;
  }
};
void select_lengths(const SelectLengthsCall& call);

struct CommitReasonsCall : Task {
  const Operand lengths{inputs[0], kRow, units};
  const Operand stop_ids{inputs[1], kRun, units};
  const Operand jump_rows{inputs[2], kRow, units};
  const Operand token_ids{inputs[3], kRow, units};
  const Operand reasons{outputs[0], kPosition, units};
  Selection settings(int64_t unit) const {
    auto settings = load<Selection>(record);
    return settings;
  }
};
void commit_reasons(const CommitReasonsCall& call);

struct CommitStepCall : Task {
  const Operand sampled_ids{inputs[0], kPosition, units};
  const Operand greedy_ids{inputs[1], kPosition, units};
  const Operand sampled_confidence{inputs[2], kPosition, units};
  const Operand greedy_confidence{inputs[3], kPosition, units};
  const Operand entropy{inputs[4], kPosition, units};
  const Operand previous_failure{inputs[5], kPosition, units};
  const Operand ponder{inputs[6], kRow, units};
  const Operand stagnation{inputs[7], kRow, units};
  const Operand stop_ids{inputs[8], kRun, units};
  const Operand remaining{inputs[9], kRow, units};
  const Operand active{inputs[10], kRow, units};
  const Operand valid_mask{inputs[11], kPosition, units};
  const Operand row_settings{inputs[12], kRun, units};
  const Operand normal_lengths{outputs[0], kPosition, units};
  const Operand commit_lengths{outputs[1], kPosition, units};
  const Operand commit_ids{outputs[2], kPosition, units};
  const Operand jump_rows{outputs[3], kPosition, units};
  const Operand next_ponder{outputs[4], kPosition, units};
  const Operand next_stagnation{outputs[5], kPosition, units};
  const Operand reasons{outputs[6], kPosition, units};
  const Operand next_failure{outputs[7], kPosition, units};
  Policy settings(int64_t unit) const {
    auto settings = load<Policy>(row_settings ? row_settings.at<uint32_t>(unit) : record);
    return settings;
  }
};
void commit_step(const CommitStepCall& call);

struct MarkTokensCall : Task {
  const Operand suppress_ids{inputs[0], kRun, units};
  const Operand recent_ids{inputs[1], kRun, units};
  const Operand generated_ids{inputs[2], kRun, units};
  const Operand bias_ids{inputs[3], kRun, units};
  const Operand biases{inputs[4], kRun, units};
  const Operand repetition_penalty{inputs[5], kRun, units};
  const Operand presence_penalty{inputs[6], kRun, units};
  const Operand frequency_penalty{inputs[7], kRun, units};
  const Operand suppressed{outputs[0], kPosition, units};
  const Operand adjusted{outputs[1], kPosition, units};
  const Operand adjusted_ids{outputs[2], kPosition, units};
  const Operand adjustments{outputs[3], kPosition, units};
  Edits settings(int64_t unit) const {
    auto settings = load<Edits>(record);
    repetition_penalty.apply_to(settings.repetition_penalty, unit);
    presence_penalty.apply_to(settings.presence_penalty, unit);
    frequency_penalty.apply_to(settings.frequency_penalty, unit);
    return settings;
  }
};
void mark_tokens(const MarkTokensCall& call);

struct FindCutoffCall : Task {
  const Operand logits{inputs[0], kPosition, units};
  const Operand temperature{inputs[1], kRun, units};
  const Operand min_p{inputs[2], kRun, units};
  const Operand allowed{inputs[3], kRun, units};
  const Operand suppressed{inputs[4], kRun, units};
  const Operand adjusted{inputs[5], kRun, units};
  const Operand adjusted_ids{inputs[6], kRun, units};
  const Operand adjustments{inputs[7], kRun, units};
  const Operand top_k{inputs[8], kRun, units};
  const Operand top_p{inputs[9], kRun, units};
  const Operand least_kept{outputs[0], kPosition, units};
  const Operand unfiltered{outputs[1], kPosition, units};
  Filters settings(int64_t unit) const {
    auto settings = load<Filters>(record);
    temperature.apply_to(settings.temperature, unit);
    min_p.apply_to(settings.min_p, unit);
    top_k.apply_to(settings.top_k, unit);
    top_p.apply_to(settings.top_p, unit);
    return settings;
  }
};
void find_cutoff(const FindCutoffCall& call);

struct TokenStatsCall : Task {
  const Operand logits{inputs[0], kPosition, units};
  const Operand temperature{inputs[1], kRun, units};
  const Operand min_p{inputs[2], kRun, units};
  const Operand allowed{inputs[3], kRun, units};
  const Operand suppressed{inputs[4], kRun, units};
  const Operand adjusted{inputs[5], kRun, units};
  const Operand adjusted_ids{inputs[6], kRun, units};
  const Operand adjustments{inputs[7], kRun, units};
  const Operand cutoff{inputs[8], kPosition, units};
  const Operand keys{inputs[9], kRun, units};
  const Operand token_ids{inputs[10], kPosition, units};
  const Operand sampled_ids{outputs[0], kPosition, units};
  const Operand sampled_confidence{outputs[1], kPosition, units};
  const Operand greedy_ids{outputs[2], kPosition, units};
  const Operand greedy_confidence{outputs[3], kPosition, units};
  const Operand entropy{outputs[4], kPosition, units};
  const Operand log_normalizer{outputs[5], kPosition, units};
  const Operand peak{outputs[6], kPosition, units};
  Drawing settings(int64_t unit) const {
    auto settings = load<Drawing>(record);
    temperature.apply_to(settings.temperature, unit);
    min_p.apply_to(settings.min_p, unit);
    return settings;
  }
};
void token_stats(const TokenStatsCall& call);

struct TokenProbabilitiesCall : Task {
  const Operand logits{inputs[0], kPosition, units};
  const Operand temperature{inputs[1], kRun, units};
  const Operand min_p{inputs[2], kRun, units};
  const Operand allowed{inputs[3], kRun, units};
  const Operand suppressed{inputs[4], kRun, units};
  const Operand adjusted{inputs[5], kRun, units};
  const Operand adjusted_ids{inputs[6], kRun, units};
  const Operand adjustments{inputs[7], kRun, units};
  const Operand cutoff{inputs[8], kPosition, units};
  const Operand probabilities{outputs[0], kPosition, units};
  Rounding settings(int64_t unit) const {
    auto settings = load<Rounding>(record);
    temperature.apply_to(settings.temperature, unit);
    min_p.apply_to(settings.min_p, unit);
    return settings;
  }
};
void token_probabilities(const TokenProbabilitiesCall& call);

struct TopTwoMarginCall : Task {
  const Operand logits{inputs[0], kPosition, units};
  const Operand temperature{inputs[1], kRun, units};
  const Operand min_p{inputs[2], kRun, units};
  const Operand allowed{inputs[3], kRun, units};
  const Operand suppressed{inputs[4], kRun, units};
  const Operand adjusted{inputs[5], kRun, units};
  const Operand adjusted_ids{inputs[6], kRun, units};
  const Operand adjustments{inputs[7], kRun, units};
  const Operand cutoff{inputs[8], kPosition, units};
  const Operand margin{outputs[0], kPosition, units};
  Scaling settings(int64_t unit) const {
    auto settings = load<Scaling>(record);
    temperature.apply_to(settings.temperature, unit);
    min_p.apply_to(settings.min_p, unit);
    return settings;
  }
};
void top_two_margin(const TopTwoMarginCall& call);

struct LogprobsGradientCall : Task {
  const Operand logits{inputs[0], kPosition, units};
  const Operand temperature{inputs[1], kRun, units};
  const Operand token_ids{inputs[2], kPosition, units};
  const Operand ignore_index{inputs[3], kShared, units};
  const Operand peak{inputs[4], kPosition, units};
  const Operand rivals{inputs[5], kPosition, units};
  const Operand cotangents{inputs[6], kPosition, units};
  const Operand gradient{outputs[0], kPosition, units};
  Scaling settings(int64_t unit) const {
    auto settings = load<Scaling>(record);
    temperature.apply_to(settings.temperature, unit);
    return settings;
  }
};
void logprobs_gradient(const LogprobsGradientCall& call);

struct TopTokensCall : Task {
  const Operand logits{inputs[0], kPosition, units};
  const Operand temperature{inputs[1], kRun, units};
  const Operand min_p{inputs[2], kRun, units};
  const Operand allowed{inputs[3], kRun, units};
  const Operand suppressed{inputs[4], kRun, units};
  const Operand adjusted{inputs[5], kRun, units};
  const Operand adjusted_ids{inputs[6], kRun, units};
  const Operand adjustments{inputs[7], kRun, units};
  const Operand cutoff{inputs[8], kPosition, units};
  const Operand ids{outputs[0], kPosition, units};
  const Operand logprobs{outputs[1], kPosition, units};
  const Operand leading_logits{outputs[2], kPosition, units};
  Leaders settings(int64_t unit) const {
    auto settings = load<Leaders>(record);
    temperature.apply_to(settings.temperature, unit);
    min_p.apply_to(settings.min_p, unit);
    return settings;
  }
};
void top_tokens(const TopTokensCall& call);

struct LeadersAndCutoffCall : Task {
  const Operand logits{inputs[0], kPosition, units};
  const Operand temperature{inputs[1], kRun, units};
  const Operand min_p{inputs[2], kRun, units};
  const Operand allowed{inputs[3], kRun, units};
  const Operand suppressed{inputs[4], kRun, units};
  const Operand adjusted{inputs[5], kRun, units};
  const Operand adjusted_ids{inputs[6], kRun, units};
  const Operand adjustments{inputs[7], kRun, units};
  const Operand top_k{inputs[8], kRun, units};
  const Operand top_p{inputs[9], kRun, units};
  const Operand least_kept{outputs[0], kPosition, units};
  const Operand unfiltered{outputs[1], kPosition, units};
  const Operand ids{outputs[2], kPosition, units};
  const Operand logprobs{outputs[3], kPosition, units};
  const Operand leading_logits{outputs[4], kPosition, units};
  FilteredLeaders settings(int64_t unit) const {
    auto settings = load<FilteredLeaders>(record);
    temperature.apply_to(settings.temperature, unit);
    min_p.apply_to(settings.min_p, unit);
    top_k.apply_to(settings.top_k, unit);
    top_p.apply_to(settings.top_p, unit);
    return settings;
  }
};
void leaders_and_cutoff(const LeadersAndCutoffCall& call);

struct TokenLogprobsCall : Task {
  const Operand logits{inputs[0], kPosition, units};
  const Operand temperature{inputs[1], kRun, units};
  const Operand min_p{inputs[2], kRun, units};
  const Operand allowed{inputs[3], kRun, units};
  const Operand suppressed{inputs[4], kRun, units};
  const Operand adjusted{inputs[5], kRun, units};
  const Operand adjusted_ids{inputs[6], kRun, units};
  const Operand adjustments{inputs[7], kRun, units};
  const Operand cutoff{inputs[8], kPosition, units};
  const Operand token_ids{inputs[9], kPosition, units};
  const Operand ignore_index{inputs[10], kShared, units};
  const Operand logprobs{outputs[0], kPosition, units};
  const Operand peak{outputs[1], kPosition, units};
  const Operand rivals{outputs[2], kPosition, units};
  Scaling settings(int64_t unit) const {
    auto settings = load<Scaling>(record);
    temperature.apply_to(settings.temperature, unit);
    min_p.apply_to(settings.min_p, unit);
    return settings;
  }
};
void token_logprobs(const TokenLogprobsCall& call);

struct SampleTokensCall : Task {
  const Operand logits{inputs[0], kPosition, units};
  const Operand temperature{inputs[1], kRun, units};
  const Operand min_p{inputs[2], kRun, units};
  const Operand allowed{inputs[3], kRun, units};
  const Operand suppressed{inputs[4], kRun, units};
  const Operand adjusted{inputs[5], kRun, units};
  const Operand adjusted_ids{inputs[6], kRun, units};
  const Operand adjustments{inputs[7], kRun, units};
  const Operand cutoff{inputs[8], kPosition, units};
  const Operand keys{inputs[9], kRun, units};
  const Operand sampled_ids{outputs[0], kPosition, units};
  const Operand sampled_logprobs{outputs[1], kPosition, units};
  const Operand ids{outputs[2], kPosition, units};
  const Operand logprobs{outputs[3], kPosition, units};
  const Operand leading_logits{outputs[4], kPosition, units};
  Reporting settings(int64_t unit) const {
    auto settings = load<Reporting>(record);
    temperature.apply_to(settings.temperature, unit);
    min_p.apply_to(settings.min_p, unit);
    return settings;
  }
};
void sample_tokens(const SampleTokensCall& call);

struct PickTokensCall : Task {
  const Operand logits{inputs[0], kPosition, units};
  const Operand temperature{inputs[1], kRun, units};
  const Operand min_p{inputs[2], kRun, units};
  const Operand allowed{inputs[3], kRun, units};
  const Operand suppressed{inputs[4], kRun, units};
  const Operand adjusted{inputs[5], kRun, units};
  const Operand adjusted_ids{inputs[6], kRun, units};
  const Operand adjustments{inputs[7], kRun, units};
  const Operand cutoff{inputs[8], kPosition, units};
  const Operand share{inputs[9], kPosition, units};
  const Operand ids{outputs[0], kPosition, units};
  const Operand weights{outputs[1], kPosition, units};
  const Operand counts{outputs[2], kPosition, units};
  Picking settings(int64_t unit) const {
    auto settings = load<Picking>(record);
    temperature.apply_to(settings.temperature, unit);
    min_p.apply_to(settings.min_p, unit);
    return settings;
  }
};
void pick_tokens(const PickTokensCall& call);

struct SumRowsCall : Task {
  const Operand ids{inputs[0], kPosition, units};
  const Operand weights{inputs[1], kPosition, units};
  const Operand counts{inputs[2], kPosition, units};
  const Operand table{inputs[3], kShared, units};
  const Operand sums{outputs[0], kPosition, units};
  Packing settings(int64_t unit) const {
    auto settings = load<Packing>(record);
    return settings;
  }
};
void sum_rows(const SumRowsCall& call);

struct SumQuantizedRowsCall : Task {
  const Operand ids{inputs[0], kPosition, units};
  const Operand weights{inputs[1], kPosition, units};
  const Operand counts{inputs[2], kPosition, units};
  const Operand table{inputs[3], kShared, units};
  const Operand scales{inputs[4], kShared, units};
  const Operand biases{inputs[5], kShared, units};
  const Operand sums{outputs[0], kPosition, units};
  Packing settings(int64_t unit) const {
    auto settings = load<Packing>(record);
    return settings;
  }
};
void sum_quantized_rows(const SumQuantizedRowsCall& call);

struct SettleDraftsCall : Task {
  const Operand logits{inputs[0], kPosition, units};
  const Operand temperature{inputs[1], kRun, units};
  const Operand min_p{inputs[2], kRun, units};
  const Operand allowed{inputs[3], kRun, units};
  const Operand suppressed{inputs[4], kRun, units};
  const Operand adjusted{inputs[5], kRun, units};
  const Operand adjusted_ids{inputs[6], kRun, units};
  const Operand adjustments{inputs[7], kRun, units};
  const Operand cutoff{inputs[8], kPosition, units};
  const Operand keys{inputs[9], kRun, units};
  const Operand draft_ids{inputs[10], kRow, units};
  const Operand draft_logits{inputs[11], kRow, units};
  const Operand draft_peak{inputs[12], kRow, units};
  const Operand draft_confidence{inputs[13], kRow, units};
  const Operand draft_cutoff{inputs[14], kRow, units};
  const Operand draft_temperature{inputs[15], kRun, units};
  const Operand token_ids{outputs[0], kPosition, units};
  Redrawing settings(int64_t unit) const {
    auto settings = load<Redrawing>(record);
    temperature.apply_to(settings.temperature, unit);
    min_p.apply_to(settings.min_p, unit);
    draft_temperature.apply_to(settings.draft_temperature, unit);
    return settings;
  }
};
void settle_drafts(const SettleDraftsCall& call);

struct SettleBlocksCall : Task {
  const Operand logits{inputs[0], kPosition, units};
  const Operand temperature{inputs[1], kRun, units};
  const Operand min_p{inputs[2], kRun, units};
  const Operand allowed{inputs[3], kRun, units};
  const Operand suppressed{inputs[4], kRun, units};
  const Operand adjusted{inputs[5], kRun, units};
  const Operand adjusted_ids{inputs[6], kRun, units};
  const Operand adjustments{inputs[7], kRun, units};
  const Operand cutoff{inputs[8], kPosition, units};
  const Operand keys{inputs[9], kRun, units};
  const Operand draft_ids{inputs[10], kRow, units};
  const Operand draft_logits{inputs[11], kRow, units};
  const Operand draft_peak{inputs[12], kRow, units};
  const Operand draft_confidence{inputs[13], kRow, units};
  const Operand draft_cutoff{inputs[14], kRow, units};
  const Operand draft_temperature{inputs[15], kRun, units};
  const Operand token_ids{outputs[0], kPosition, units};
  const Operand notes{outputs[1], kPosition, units};
  Redrawing settings(int64_t unit) const {
    auto settings = load<Redrawing>(record);
    temperature.apply_to(settings.temperature, unit);
    min_p.apply_to(settings.min_p, unit);
    draft_temperature.apply_to(settings.draft_temperature, unit);
    return settings;
  }
};
void settle_blocks(const SettleBlocksCall& call);

struct DraftLengthsCall : Task {
  const Operand token_ids{inputs[0], kPosition, units};
  const Operand draft_ids{inputs[1], kRow, units};
  const Operand stop_ids{inputs[2], kRun, units};
  const Operand max_length{inputs[3], kRun, units};
  const Operand lengths{outputs[0], kPosition, units};
  Trimming settings(int64_t unit) const {
    auto settings = load<Trimming>(record);
    max_length.apply_to(settings.max_length, unit);
    return settings;
  }
};
void draft_lengths(const DraftLengthsCall& call);

struct CapLogitsCall : Task {
  const Operand logits{inputs[0], kPosition, units};
  const Operand capped{outputs[0], kPosition, units};
  Cap settings(int64_t unit) const {
    auto settings = load<Cap>(record);
    return settings;
  }
};
void cap_logits(const CapLogitsCall& call);

struct AcceptThresholdCall : Task {
  const Operand scores{inputs[0], kPosition, units};
  const Operand candidates{inputs[1], kPosition, units};
  const Operand threshold{inputs[2], kRun, units};
  const Operand accepted{outputs[0], kPosition, units};
  Acceptance settings(int64_t unit) const {
    auto settings = load<Acceptance>(record);
    threshold.apply_to(settings.threshold, unit);
    return settings;
  }
};
void accept_threshold(const AcceptThresholdCall& call);

struct AcceptRankedCall : Task {
  const Operand scores{inputs[0], kPosition, units};
  const Operand candidates{inputs[1], kPosition, units};
  const Operand threshold{inputs[2], kRun, units};
  const Operand factor{inputs[3], kRun, units};
  const Operand count{inputs[4], kRun, units};
  const Operand accepted{outputs[0], kPosition, units};
  Acceptance settings(int64_t unit) const {
    auto settings = load<Acceptance>(record);
    threshold.apply_to(settings.threshold, unit);
    factor.apply_to(settings.factor, unit);
    count.apply_to(settings.count, unit);
    return settings;
  }
};
void accept_ranked(const AcceptRankedCall& call);

struct AcceptDraftCall : Task {
  const Operand token_ids{inputs[0], kPosition, units};
  const Operand draft_ids{inputs[1], kPosition, units};
  const Operand stop_ids{inputs[2], kRun, units};
  const Operand candidates{inputs[3], kPosition, units};
  const Operand count{inputs[4], kRun, units};
  const Operand accepted{outputs[0], kPosition, units};
  Acceptance settings(int64_t unit) const {
    auto settings = load<Acceptance>(record);
    count.apply_to(settings.count, unit);
    return settings;
  }
};
void accept_draft(const AcceptDraftCall& call);

#define MLX_COMMIT_KERNELS \
  {.name = "commit_confidence", .run = [](const Task& task) { commit_confidence({task}); }, .unit = Unit::kElement, .across = 0, .in_place = 0b0, .grain = 32768, .scratch = 0, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "prefix_lengths", .run = [](const Task& task) { prefix_lengths({task}); }, .unit = Unit::kRow, .across = 0, .in_place = 0b0, .grain = 262144, .scratch = 0, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "stop_lengths", .run = [](const Task& task) { stop_lengths({task}); }, .unit = Unit::kRow, .across = 0, .in_place = 0b0, .grain = 262144, .scratch = 0, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "bounded_lengths", .run = [](const Task& task) { bounded_lengths({task}); }, .unit = Unit::kRow, .across = 0, .in_place = 0b0, .grain = 262144, .scratch = 0, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "select_lengths", .run = [](const Task& task) { select_lengths({task}); }, .unit = Unit::kRow, .across = 0, .in_place = 0b0, .grain = 262144, .scratch = 0, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "commit_reasons", .run = [](const Task& task) { commit_reasons({task}); }, .unit = Unit::kRow, .across = 3, .in_place = 0b0, .grain = 262144, .scratch = 0, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "commit_step", .run = [](const Task& task) { commit_step({task}); }, .unit = Unit::kRow, .across = 0, .in_place = 0b0, .grain = 32768, .scratch = 5, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "mark_tokens", .run = [](const Task& task) { mark_tokens({task}); }, .unit = Unit::kRow, .across = 8, .in_place = 0b0, .grain = 16384, .scratch = 4, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "find_cutoff", .run = [](const Task& task) { find_cutoff({task}); }, .unit = Unit::kPosition, .across = 0, .in_place = 0b1, .grain = 524288, .scratch = 9, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "token_stats", .run = [](const Task& task) { token_stats({task}); }, .unit = Unit::kPosition, .across = 0, .in_place = 0b1, .grain = 524288, .scratch = 1, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "token_probabilities", .run = [](const Task& task) { token_probabilities({task}); }, .unit = Unit::kPosition, .across = 0, .in_place = 0b1, .grain = 262144, .scratch = 0, .shares = 16, .phases = 1, .overwrites = true}, \
  {.name = "top_two_margin", .run = [](const Task& task) { top_two_margin({task}); }, .unit = Unit::kPosition, .across = 0, .in_place = 0b1, .grain = 524288, .scratch = 0, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "logprobs_gradient", .run = [](const Task& task) { logprobs_gradient({task}); }, .unit = Unit::kPosition, .across = 0, .in_place = 0b1, .grain = 262144, .scratch = 0, .shares = 16, .phases = 1, .overwrites = true}, \
  {.name = "top_tokens", .run = [](const Task& task) { top_tokens({task}); }, .unit = Unit::kPosition, .across = 0, .in_place = 0b1, .grain = 524288, .scratch = 1, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "leaders_and_cutoff", .run = [](const Task& task) { leaders_and_cutoff({task}); }, .unit = Unit::kPosition, .across = 0, .in_place = 0b1, .grain = 524288, .scratch = 9, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "token_logprobs", .run = [](const Task& task) { token_logprobs({task}); }, .unit = Unit::kPosition, .across = 0, .in_place = 0b1, .grain = 524288, .scratch = 1, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "sample_tokens", .run = [](const Task& task) { sample_tokens({task}); }, .unit = Unit::kPosition, .across = 0, .in_place = 0b1, .grain = 524288, .scratch = 1, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "pick_tokens", .run = [](const Task& task) { pick_tokens({task}); }, .unit = Unit::kPosition, .across = 0, .in_place = 0b1, .grain = 524288, .scratch = 1, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "sum_rows", .run = [](const Task& task) { sum_rows({task}); }, .unit = Unit::kPosition, .across = 4, .in_place = 0b1000, .grain = 4096, .scratch = 16, .shares = 1, .phases = 1, .overwrites = false}, \
  {.name = "sum_quantized_rows", .run = [](const Task& task) { sum_quantized_rows({task}); }, .unit = Unit::kPosition, .across = 6, .in_place = 0b1000, .grain = 4096, .scratch = 16, .shares = 1, .phases = 1, .overwrites = false}, \
  {.name = "settle_drafts", .run = [](const Task& task) { settle_drafts({task}); }, .unit = Unit::kPosition, .across = 0, .in_place = 0b100000000001, .grain = 524288, .scratch = 1, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "settle_blocks", .run = [](const Task& task) { settle_blocks({task}); }, .unit = Unit::kPosition, .across = 0, .in_place = 0b100000000001, .grain = 524288, .scratch = 1, .shares = 16, .phases = 2, .overwrites = false}, \
  {.name = "draft_lengths", .run = [](const Task& task) { draft_lengths({task}); }, .unit = Unit::kRow, .across = 0, .in_place = 0b0, .grain = 262144, .scratch = 0, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "cap_logits", .run = [](const Task& task) { cap_logits({task}); }, .unit = Unit::kElement, .across = 0, .in_place = 0b0, .grain = 262144, .scratch = 0, .shares = 16, .phases = 1, .overwrites = true}, \
  {.name = "accept_threshold", .run = [](const Task& task) { accept_threshold({task}); }, .unit = Unit::kRow, .across = 0, .in_place = 0b0, .grain = 262144, .scratch = 0, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "accept_ranked", .run = [](const Task& task) { accept_ranked({task}); }, .unit = Unit::kRow, .across = 0, .in_place = 0b0, .grain = 32768, .scratch = 8, .shares = 16, .phases = 1, .overwrites = false}, \
  {.name = "accept_draft", .run = [](const Task& task) { accept_draft({task}); }, .unit = Unit::kRow, .across = 0, .in_place = 0b0, .grain = 262144, .scratch = 0, .shares = 16, .phases = 1, .overwrites = false}, \

}  // namespace mlx_commit::MLX_COMMIT_ISA
