// A filter in front of a sum of exponentials, in one pass and without exp. An anchor's rough odds
// against one of its logits are the sum, in any order, of rough_odds_term over its logits.
#pragma once

#include "core/math.h"

namespace detops {

constexpr int kRoughExponentLow = -120, kRoughExponentHigh = 90;

// exp(logit - reference), interpolated linearly between powers of two: up to 6.2% too high.
// NaN gives 2^highest_exponent. Passing kRoughExponentLow for that turns the term off.
template <class T>
DETOPS_INLINE T rough_odds_term(T logit, T reference, T highest_exponent) {
  using S = ScalarOf<T>;
  using F = FloatFormat<S>;
  // Adding kShift leaves the biased exponent, and kFractionBits below it, in the low bits.
  constexpr int kFractionBits = 12, kSpareBits = F::kMantissaBits - kFractionBits;
  constexpr S kShift = static_cast<S>((uint64_t{1} << kSpareBits) + F::kBias);
  const T exponent = (logit - reference) * static_cast<S>(1.4426950408889634);
  const T bounded = min(highest_exponent, max(exponent, splat<T>(kRoughExponentLow)));
  return bit_cast<T>(bit_cast<BitsOf<T>>(bounded + kShift) << kSpareBits);
}

// Rough odds below the result mean exact odds below those of every anchor whose rough ones are
// `odds` or more. So the result is also at most the exact odds behind `odds`.
template <class T>
DETOPS_INLINE T rough_odds_floor(T odds, int64_t num_classes) {
  using S = ScalarOf<T>;
  const S allowance = S{1.07} + static_cast<S>(num_classes) * S{0x1p-22};
  // Below, terms held up by kRoughExponentLow may count. Above, a term may have been cut short.
  return odds < S{0x1p-80} ? T{} : min(odds / allowance, splat<T>(0x1p89));
}

}  // namespace detops
