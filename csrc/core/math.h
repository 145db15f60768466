// Elementary functions with the same bits everywhere: library versions differ in the last one.
#pragma once

#include "core/lanes.h"

namespace detops {

template <class S>
struct FloatFormat;

// ln2 is split so that its first part times any exponent is exact.
template <>
struct FloatFormat<float> {
  static constexpr int kMantissaBits = 23, kBias = 127, kExpDegree = 7, kLogTerms = 4;
  static constexpr float kExpLow = -104.f, kExpHigh = 89.f;
  static constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
};

template <>
struct FloatFormat<double> {
  static constexpr int kMantissaBits = 52, kBias = 1023, kExpDegree = 13, kLogTerms = 10;
  static constexpr double kExpLow = -746., kExpHigh = 710.;
  static constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
};

// The Taylor series of exp from term kTerm on, divided by r^kTerm.
template <int kTerm, uint64_t kFactorial, class T>
DETOPS_INLINE T exp_series(T r) {
  using S = ScalarOf<T>;
  constexpr S coefficient = static_cast<S>(1.0 / kFactorial);
  if constexpr (kTerm == FloatFormat<S>::kExpDegree) {
    return splat<T>(coefficient);
  } else {
    return coefficient + r * exp_series<kTerm + 1, kFactorial*(kTerm + 1)>(r);
  }
}

// Within 2 ulp. exp(0) is 1; overflow, gradual underflow and NaN are as in IEEE 754.
template <class T>
DETOPS_INLINE T exp(T x) {
  using S = ScalarOf<T>;
  using F = FloatFormat<S>;
  x = clamp(x, splat<T>(F::kExpLow), splat<T>(F::kExpHigh));

  // Adding kShift leaves round(x / ln2) + 2 * kBias in the low bits.
  constexpr S kShift = static_cast<S>((uint64_t{3} << (F::kMantissaBits - 1)) + 2 * F::kBias);
  const T shifted = x * static_cast<S>(1.4426950408889634) + kShift;
  const T n = shifted - kShift;
  const T r = (x - n * F::kLn2High) - n * F::kLn2Low;

  // 2^n comes as two factors, each a normal number even where the result is not.
  const BitsOf<T> exponents = bit_cast<BitsOf<T>>(shifted);
  const BitsOf<T> half = exponents >> 1;
  return exp_series<0, 1>(r) * bit_cast<T>(half << F::kMantissaBits) *
         bit_cast<T>((exponents - half) << F::kMantissaBits);
}

// exp(x) for x <= 0, in fewer steps, where nothing is decided by the last bits. In float32 it is
// within (3 + |x|) / 2^23 of a normal value, and 0 below 2^-126.5. exp(0) is 1.
template <class T>
DETOPS_INLINE T quick_exp(T x) {
  if constexpr (sizeof(ScalarOf<T>) == 8) {
    return exp(x);
  } else {
    using F = FloatFormat<float>;
    constexpr float kShift = (3 << (F::kMantissaBits - 1)) + F::kBias;
    const T power = max(x * 1.4426950408889634f, splat<T>(-F::kBias));
    const T shifted = power + kShift, r = power - (shifted - kShift);
    // The minimax polynomial of 2^r for |r| <= 1/2.
    const T square = r * r, high = 0x1.3cea88p-7f + r * 0x1.5bba14p-10f;
    const T middle = 0x1.ebf9bcp-3f + r * 0x1.c6b752p-5f;
    const T fraction = (1 + r * 0x1.62e42ap-1f) + square * (middle + square * high);
    return fraction * bit_cast<T>(bit_cast<BitsOf<T>>(shifted) << F::kMantissaBits);
  }
}

// 2 z / 3 + 2 z^2 / 5 + ... from term kTerm on, divided by z^(kTerm - 1).
template <int kTerm, class T>
DETOPS_INLINE T log_series(T z) {
  using S = ScalarOf<T>;
  constexpr S coefficient = static_cast<S>(2.0 / (2 * kTerm + 1));
  if constexpr (kTerm == FloatFormat<S>::kLogTerms) {
    return z * coefficient;
  } else {
    return z * (coefficient + log_series<kTerm + 1>(z));
  }
}

// Within 2 ulp. log(1) is 0; zero, negative, subnormal, infinite and NaN are as in IEEE 754.
template <class T>
DETOPS_INLINE T log(T x) {
  using S = ScalarOf<T>;
  using F = FloatFormat<S>;
  constexpr BitsOf<S> kUnit = BitsOf<S>{1} << F::kMantissaBits;
  constexpr S kScale = static_cast<S>(kUnit);
  const auto subnormal = x < bit_cast<S>(kUnit);

  // x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2.
  const BitsOf<S> lowest = bit_cast<BitsOf<S>>(static_cast<S>(0.7071067811865476));
  const BitsOf<T> bits =
      bit_cast<BitsOf<T>>(subnormal ? x * kScale : x) + (F::kBias * kUnit - lowest);
  const T f = bit_cast<T>((bits & (kUnit - 1)) + lowest) - 1;
  const T n =
      bit_cast<T>(bits >> F::kMantissaBits | bit_cast<BitsOf<S>>(kScale)) -
      (subnormal ? splat<T>(kScale + F::kBias + F::kMantissaBits) : splat<T>(kScale + F::kBias));

  // log(1 + f) = 2 atanh(s) = f - s (f - series), which leaves the leading term exact.
  const T s = f / (f + 2);
  const T result = n * F::kLn2High + (f - (s * (f - log_series<1>(s * s)) - n * F::kLn2Low));
  const T special = x == 0 ? splat<T>(-kInfinity<S>) : x > 0 ? x : splat<T>(kNaN<S>);
  return ((x > 0) & (x < kInfinity<S>)) ? result : special;
}

template <class T>
DETOPS_INLINE T sigmoid(T x) {
  constexpr ScalarOf<T> kOne = 1;
  return kOne / (kOne + exp(-x));
}

// A softmax adds term c to partial sum c % kSoftmaxSums, in ascending c. The partial sums are then
// added in adjacent pairs until one is left. Every layout and device can follow this order cheaply.
constexpr int kSoftmaxSums = 16;

template <int kCount = kSoftmaxSums, class T>
DETOPS_INLINE T pairwise_sum(const T* values) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    return pairwise_sum<kCount / 2>(values) + pairwise_sum<kCount / 2>(values + kCount / 2);
  }
}

}  // namespace detops
