// A value with its derivative. Running a formula on these differentiates it, so no kernel holds a
// second copy of one.
#pragma once

#include "core/math.h"

namespace detops {

template <class T>
struct Dual {
  T value, slope;
};

template <class T>
struct Lanes<Dual<T>> {
  using Scalar = ScalarOf<T>;
};

// What does not depend on a variable has the slope 0, even beside an infinity or NaN.
template <class T>
DETOPS_INLINE T chained(T slope, T factor) {
  return slope == 0 ? T{} : slope * factor;
}

template <class T>
DETOPS_INLINE Dual<T> operator+(Dual<T> a, Dual<T> b) {
  return {a.value + b.value, a.slope + b.slope};
}

template <class T>
DETOPS_INLINE Dual<T> operator-(Dual<T> a, Dual<T> b) {
  return {a.value - b.value, a.slope - b.slope};
}

template <class T>
DETOPS_INLINE Dual<T> operator-(ScalarOf<T> a, Dual<T> b) {
  return {a - b.value, T{} - b.slope};
}

template <class T>
DETOPS_INLINE Dual<T> operator*(Dual<T> a, Dual<T> b) {
  return {a.value * b.value, chained(a.slope, b.value) + chained(b.slope, a.value)};
}

template <class T>
DETOPS_INLINE Dual<T> operator*(ScalarOf<T> a, Dual<T> b) {
  return {a * b.value, a * b.slope};
}

template <class T>
DETOPS_INLINE Dual<T> operator/(Dual<T> a, Dual<T> b) {
  const T ratio = a.value / b.value;
  return {ratio, chained(a.slope - chained(b.slope, ratio), 1 / b.value)};
}

template <class T>
DETOPS_INLINE Dual<T> exp(Dual<T> x) {
  const T value = exp(x.value);
  return {value, chained(x.slope, value)};
}

template <class T>
DETOPS_INLINE Dual<T> log(Dual<T> x) {
  return {log(x.value), chained(x.slope, 1 / x.value)};
}

// As in torch.clamp, `a` keeps its slope where the bound leaves it equal, which NaN never is.
// Elsewhere the slope is multiplied by 0, so an overflow still shows. Bounds are constants.
template <class T>
DETOPS_INLINE Dual<T> max(Dual<T> a, Dual<T> bound) {
  const T value = max(a.value, bound.value);
  return {value, a.slope * (value == a.value ? splat<T>(1) : T{})};
}

// An infinite bound stands for none, so it lets NaN through.
template <class T>
DETOPS_INLINE Dual<T> min(Dual<T> a, Dual<T> bound) {
  const T value = min(a.value, bound.value);
  const auto unchanged = (value == a.value) | (bound.value == kInfinity<ScalarOf<T>>);
  return {value, a.slope * (unchanged ? splat<T>(1) : T{})};
}

}  // namespace detops
