// Hard negative mining: the candidates with the lowest rank_key(hardness, anchor) are kept.
#pragma once

#include "core/math.h"

namespace detops {

DETOPS_INLINE int64_t negatives_to_keep(int64_t num_pos, float ratio, int64_t min_negatives,
                                        int64_t num_candidates) {
  const float wanted = min(static_cast<float>(num_pos) * ratio, 0x1p62f);
  return min(max(static_cast<int64_t>(wanted), min_negatives), num_candidates);
}

// What to subtract from the logits before exp, given the largest that is not the background's.
template <class T>
DETOPS_INLINE T logit_shift(T largest) {
  return largest - largest == 0 ? largest : T{};
}

// `sum` adds exp(logit - shift) in the order of kSoftmaxSums, with 0 for the background.
// logsumexp(other logits) - logit(background): the log-odds against the background.
template <class T>
DETOPS_INLINE T hardness_from_sum(T sum, T shift, T background_logit) {
  return (shift - background_logit) + log(sum);
}

// A filter in front of the hardness, in one pass and without exp. An anchor's rough odds are the
// sum, in any order, of rough_odds_term over its other logits.
constexpr int kRoughExponentLow = -120, kRoughExponentHigh = 90;

// exp(logit - background_logit), interpolated linearly between powers of two: up to 6.2% too high.
// NaN gives 2^highest_exponent. Passing kRoughExponentLow for that turns the term off.
template <class T>
DETOPS_INLINE T rough_odds_term(T logit, T background_logit, T highest_exponent) {
  using S = ScalarOf<T>;
  using F = FloatFormat<S>;
  // Adding kShift leaves the biased exponent, and kFractionBits below it, in the low bits.
  constexpr int kFractionBits = 12, kSpareBits = F::kMantissaBits - kFractionBits;
  constexpr S kShift = static_cast<S>((uint64_t{1} << kSpareBits) + F::kBias);
  const T exponent = (logit - background_logit) * static_cast<S>(1.4426950408889634);
  const T bounded = min(highest_exponent, max(exponent, splat<T>(kRoughExponentLow)));
  return bit_cast<T>(bit_cast<BitsOf<T>>(bounded + kShift) << kSpareBits);
}

// An anchor with rough odds below the result is easier than every anchor with `odds` or more.
template <class S>
DETOPS_INLINE S rough_odds_floor(S odds, int64_t num_classes) {
  if (odds < S{0x1p-80}) return 0;  // terms held up by kRoughExponentLow may count here
  const S allowance = S{1.07} + static_cast<S>(num_classes) * S{0x1p-22};
  return min(odds / allowance, S{0x1p89});  // above that, a term may have been cut short
}

}  // namespace detops
