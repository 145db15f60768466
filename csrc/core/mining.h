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

}  // namespace detops
