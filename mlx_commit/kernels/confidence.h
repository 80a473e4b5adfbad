// The confidence of a proposed token. Every product that feeds a sum is fused by hand, so that
// the compiler has no choice to make, and all kernels get the same bits.

#include "launch.h"

MC_FUNCTION float fused_confidence(Confidence settings, float p, float entropy) {
  if (!settings.keep_nan) {
    p = is_nan(p) ? 0.5f : p;
    entropy = is_nan(entropy) ? 0.0f : at_most(entropy, largest_float());
  }
  p = within(p, settings.floor, settings.ceiling);
  const float rest = 1 - p;
  const float log_p = precise_log(p);
  const float log_rest = precise_log(rest);

  const float explained = multiply_add(p, log_p, rest * log_rest);
  float excess = at_least(at_least(entropy, 0.0f) + explained, 0.0f);
  if (settings.top_k != 0) {
    excess = at_most(excess, rest * precise_log(settings.top_k));
  }
  if (settings.min_p != 0) {
    const float rivals = rest / at_least(settings.min_p * p, 1e-6f);
    excess = at_most(excess, rest * precise_log(at_least(rivals, 1.0f)));
  }

  const float log_odds =
      multiply_add(-settings.entropy_weight, excess, log_p - log_rest + settings.bias);
  const float odds_against = precise_exp(within(-log_odds, -80.0f, 80.0f));
  const float powered = precise_pow(1 / (1 + odds_against), settings.power);
  const float fused = within(powered, settings.floor, settings.ceiling);
  return settings.complement ? 1 - fused : fused;
}
