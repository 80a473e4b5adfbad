// The failure-budget policy, one threadgroup to a row.

#include "stops.h"

template <typename Pointer>
MC_FUNCTION float rate_at(Pointer rates, int i) {
  return float(rates[i]);
}

// The longest prefix, up to `limit`, whose risk stays below the budget. Threads work out a chunk
// of rates together. Then each adds them all from left to right, which is what makes it exact.
template <typename Rates, typename Valid>
MC_FUNCTION int affordable(Group group, Rates rates, Valid valid, int limit, float budget) {
  float risk = 0;
  int length = 0;
  for (int start = 0; length == start && start < limit; start += group.size) {
    const int i = start + group.index;
    const bool counts = i < limit && is_set(valid, i);
    group.scratch->threads[group.index] =
        counts ? within(rate_at(rates, i), 0.0f, 1.0f) : infinity();
    group_barrier();
    // Risk never falls and a NaN stays, so the sums that fit are a prefix and need no branch.
    for (int run = 0; length == start + run && run < group.size; run += 16) {
      MC_UNROLL
      for (int j = 0; j < 16; ++j) {
        risk += group.scratch->threads[run + j];
        length += risk < budget ? 1 : 0;
      }
    }
    group_barrier();
  }
  return length;
}

template <typename T>
MC_FUNCTION int length_limit(Optional<T> remaining, int canvas) {
  return remaining.given ? int(within(as_count(remaining.values[0]), Long(0), Long(canvas)))
                         : canvas;
}

// The mean fall in failure rate, up to one past the previous prefix.
template <typename Before, typename After, typename Valid>
MC_FUNCTION float mean_progress(Group group, Before before, After after, Valid valid, int canvas,
                                float budget) {
  int valid_count = 0;
  for (int i = group.index; i < canvas; i += group.size) {
    valid_count += is_set(valid, i) ? 1 : 0;
  }
  valid_count = group_sum(group, valid_count);
  const int frontier = at_most(affordable(group, before, valid, canvas, budget) + 1, valid_count);

  float fall = 0;
  int count = 0;
  for (int i = group.index; i < canvas; i += group.size) {
    const int weight = i < frontier && is_set(valid, i) ? 1 : 0;
    // A product and not a select: a NaN anywhere in the row must reach the sum.
    fall += (rate_at(before, i) - rate_at(after, i)) * float(weight);
    count += weight;
  }
  fall = group_sum(group, fall);
  return fall / float(at_least(group_sum(group, count), 1));
}

template <typename Ids, typename Rates>
struct Proposal {
  Ids ids;
  Rates rates;
};

template <typename Ids, typename Rates>
MC_FUNCTION Proposal<Ids, Rates> proposal(Ids ids, Rates rates) {
  return Proposal<Ids, Rates>{ids, rates};
}

struct RowState {
  int canvas;
  int limit;
  bool active;
  Long ponder;
  Long stagnation;
};

struct Decision {
  int normal;
  int length;
  bool jumps;
  bool stops;
  int ponder;
  int stagnation;
};

template <typename Stops, typename Sampled, typename Greedy, typename Previous, typename Valid>
MC_FUNCTION Decision decide(Group group, Selection settings, Stops stops, RowState row,
                            Sampled sampled, Greedy greedy, Previous previous, Valid valid) {
  int prefix = affordable(group, sampled.rates, valid, row.limit, settings.failure_budget);
  int stop = first_stop(group, stops, sampled.ids, prefix);
  const int normal = at_most(stop + 1, prefix);

  bool jumps = false;
  if (row.active && normal == 0) {
    row.ponder = Long(Ulong(row.ponder) + 1);
    row.stagnation = Long(Ulong(row.stagnation) + 1);
    const float progress =
        mean_progress(group, previous, sampled.rates, valid, row.canvas, settings.failure_budget);
    if (settings.progress_resets && progress >= settings.min_progress) {
      row.stagnation = 0;
    }
    const bool stagnates = row.stagnation >= settings.stagnation_threshold &&
                           (settings.progress_resets || progress <= settings.min_progress);
    jumps = stagnates || (settings.max_ponder_steps && row.ponder >= settings.max_ponder_steps);
  }
  if (jumps) {
    prefix = affordable(group, greedy.rates, valid, row.limit, settings.jump_budget);
    stop = first_stop(group, stops, greedy.ids, prefix);
  }

  const int length = row.active ? at_most(stop + 1, prefix) : 0;
  const bool resets = normal > 0 || length > 0;
  return Decision{normal,
                  length,
                  jumps,
                  stop < length,
                  resets ? 0 : int(row.ponder),
                  resets ? 0 : int(row.stagnation)};
}

MC_FUNCTION int reason_for(bool commits, bool jumps, bool stops) {
  if (!commits) {
    return kNoCommit;
  }
  return stops ? kTerminalCommit : jumps ? kForcedJump : kNormalCommit;
}
