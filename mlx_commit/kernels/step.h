// Failure rates and validity worked out from token statistics where the policy asks for them.

#include "confidence.h"
#include "policy.h"

template <typename Sampled, typename Greedy, typename Entropy>
struct Statistics {
  Sampled sampled;
  Greedy greedy;
  Entropy entropy;
  Optional<bool> valid;
};

template <typename Sampled, typename Greedy, typename Entropy>
MC_FUNCTION Statistics<Sampled, Greedy, Entropy> statistics(Sampled sampled, Greedy greedy,
                                                            Entropy entropy, Optional<bool> valid) {
  return Statistics<Sampled, Greedy, Entropy>{sampled, greedy, entropy, valid};
}

template <typename Stats>
MC_FUNCTION bool is_usable(Stats stats, int i) {
  // Read before any is tested, so that the three loads overlap.
  const float sampled = float(stats.sampled[i]);
  const float greedy = float(stats.greedy[i]);
  const float entropy = float(stats.entropy[i]);
  return !(is_nan(sampled) || is_nan(greedy) || is_nan(entropy));
}

template <typename Sampled, typename Greedy, typename Entropy>
MC_FUNCTION bool is_set(Statistics<Sampled, Greedy, Entropy> stats, int i) {
  return is_usable(stats, i) && is_set(stats.valid, i);
}

template <typename Stats>
struct FailureRates {
  Confidence settings;
  Stats stats;
  bool of_greedy;
};

template <typename Stats>
MC_FUNCTION FailureRates<Stats> failure_rates(Confidence settings, Stats stats, bool of_greedy) {
  return FailureRates<Stats>{settings, stats, of_greedy};
}

template <typename Stats>
MC_FUNCTION float rate_at(FailureRates<Stats> rates, int i) {
  if (!is_usable(rates.stats, i)) {
    return 1;
  }
  const float p = rates.of_greedy ? float(rates.stats.greedy[i]) : float(rates.stats.sampled[i]);
  return fused_confidence(rates.settings, p, float(rates.stats.entropy[i]));
}
