// Vectors as wide as the instruction set being compiled for.
#pragma once

#include <utility>

#include "core/box.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace detops::cpu::DETOPS_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class S, int kCount>
struct VectorType {
  typedef S Type __attribute__((vector_size(kCount * sizeof(S))));
};

template <class S>
constexpr int kLanes = kVectorBytes / sizeof(S);

template <class S, int kCount = kLanes<S>>
using Vec = typename VectorType<S, kCount>::Type;

}  // namespace detops::cpu::DETOPS_ISA

namespace detops {

template <>
struct Lanes<cpu::DETOPS_ISA::Vec<float>> {
  using Scalar = float;
  using Bits = cpu::DETOPS_ISA::Vec<uint32_t>;
};

template <>
struct Lanes<cpu::DETOPS_ISA::Vec<double>> {
  using Scalar = double;
  using Bits = cpu::DETOPS_ISA::Vec<uint64_t>;
};

// Where one operand is a constant, GCC would compare and blend. These return the second on NaN.
#define DETOPS_EXTREMUM(name, S, intrinsic)                               \
  template <>                                                             \
  DETOPS_INLINE cpu::DETOPS_ISA::Vec<S> name(cpu::DETOPS_ISA::Vec<S> a,   \
                                             cpu::DETOPS_ISA::Vec<S> b) { \
    return intrinsic;                                                     \
  }
#if defined(__AVX512F__)
DETOPS_EXTREMUM(max, float, _mm512_maskz_max_ps(0xffff, b, a))
DETOPS_EXTREMUM(min, float, _mm512_maskz_min_ps(0xffff, b, a))
DETOPS_EXTREMUM(max, double, _mm512_maskz_max_pd(0xff, b, a))
DETOPS_EXTREMUM(min, double, _mm512_maskz_min_pd(0xff, b, a))
#elif defined(__AVX2__)
DETOPS_EXTREMUM(max, float, _mm256_max_ps(b, a))
DETOPS_EXTREMUM(min, float, _mm256_min_ps(b, a))
DETOPS_EXTREMUM(max, double, _mm256_max_pd(b, a))
DETOPS_EXTREMUM(min, double, _mm256_min_pd(b, a))
#endif
#undef DETOPS_EXTREMUM

}  // namespace detops

namespace detops::cpu::DETOPS_ISA {

template <class S>
DETOPS_INLINE Vec<S> load(const S* values) {
  Vec<S> vector;
  __builtin_memcpy(&vector, values, sizeof(vector));
  return vector;
}

DETOPS_INLINE Vec<int64_t> load_widened(const int32_t* values) {
#if defined(__AVX512F__)
  return (Vec<int64_t>)_mm512_maskz_cvtepi32_epi64(0xff,
                                                   _mm256_loadu_si256((const __m256i*)values));
#elif defined(__AVX2__)
  return (Vec<int64_t>)_mm256_cvtepi32_epi64(_mm_loadu_si128((const __m128i*)values));
#else
  return Vec<int64_t>{values[0], values[1]};
#endif
}

template <class S, class V>
DETOPS_INLINE void store(S* values, V vector) {
  static_assert(sizeof(vector[0]) == sizeof(S));
  __builtin_memcpy(values, &vector, sizeof(vector));
}

// A lane set has bit i set for lane i. This one holds the first `count` lanes, or all of them.
template <class S>
DETOPS_INLINE uint32_t first_lanes(int64_t count) {
  return (1u << min<int64_t>(count, kLanes<S>)) - 1;
}

DETOPS_INLINE int lowest_lane(uint32_t lanes) { return __builtin_ctz(lanes); }

// The lane set in which a comparison holds.
template <class Mask>
DETOPS_INLINE uint32_t lanes_where(Mask mask) {
  constexpr bool kNarrow = sizeof(mask[0]) == 4;
#if defined(__AVX512F__)
  return kNarrow ? _mm512_movepi32_mask((__m512i)mask) : _mm512_movepi64_mask((__m512i)mask);
#elif defined(__AVX2__)
  return kNarrow ? _mm256_movemask_ps((__m256)mask) : _mm256_movemask_pd((__m256d)mask);
#elif defined(__x86_64__)
  return kNarrow ? _mm_movemask_ps((__m128)mask) : _mm_movemask_pd((__m128d)mask);
#else
  uint32_t lanes = 0;
  for (int i = 0; i < (kNarrow ? 4 : 2); ++i) lanes |= mask[i] & (1u << i);
  return lanes;
#endif
}

// Bit i of the result is bit `bit` of the i-th of 64 bytes.
DETOPS_INLINE uint64_t bit_of_each_byte(const uint8_t* bytes, int bit) {
#if defined(__AVX512F__)
  return _mm512_test_epi8_mask(_mm512_loadu_si512(bytes), _mm512_set1_epi8(1 << bit));
#else
  uint64_t bits = 0;
#if defined(__AVX2__)
  for (int i = 0; i < 64; i += 32) {
    const __m256i on_top = _mm256_slli_epi16((__m256i)load(bytes + i), 7 - bit);
    bits |= uint64_t{static_cast<uint32_t>(_mm256_movemask_epi8(on_top))} << i;
  }
#else
  for (int i = 0; i < 64; i += 8) {
    uint64_t eight;
    __builtin_memcpy(&eight, bytes + i, sizeof(eight));
    bits |= (eight >> bit & 0x0101010101010101) * 0x0102040810204080 >> 56 << i;
  }
#endif
  return bits;
#endif
}

template <class S, size_t... kLane>
DETOPS_INLINE Vec<S> lane_numbers(std::index_sequence<kLane...>) {
  return Vec<S>{static_cast<S>(kLane)...};
}

template <class S>
DETOPS_INLINE Vec<S> lane_numbers() {
  return lane_numbers<S>(std::make_index_sequence<kLanes<S>>{});
}

// Reads no more than `count` values; the other lanes get `fill`.
template <class S>
DETOPS_INLINE Vec<S> load_first(const S* values, int64_t count, S fill) {
  Vec<S> vector = splat<Vec<S>>(fill);
#if defined(__AVX512F__)
  if constexpr (sizeof(S) == 4) {
    return _mm512_mask_loadu_ps(vector, first_lanes<S>(count), values);
  } else {
    return _mm512_mask_loadu_pd(vector, first_lanes<S>(count), values);
  }
#elif defined(__AVX2__)
  const auto wanted = lane_numbers<S>() < static_cast<S>(min<int64_t>(count, kLanes<S>));
  const __m256 loaded = _mm256_maskload_ps(reinterpret_cast<const float*>(values), (__m256i)wanted);
  return wanted ? (Vec<S>)loaded : vector;
#else
  if (count >= kLanes<S>) return load(values);
  for (int i = 0; i < kLanes<S> - 1; ++i) {
    if (i < count) vector[i] = values[i];
  }
  return vector;
#endif
}

// The given lanes of `a` followed by `b`.
template <size_t... kLane, class V>
DETOPS_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kLane...});
#endif
}

// Lane i is lane `lanes[i]` of `vector`.
template <class V>
DETOPS_INLINE V pick_lanes(V vector, BitsOf<V> lanes) {
#ifdef __clang__
  V picked;
  for (int i = 0; i < kLanes<ScalarOf<V>>; ++i) picked[i] = vector[lanes[i]];
  return picked;
#else
  return __builtin_shuffle(vector, lanes);
#endif
}

template <int kFirst, class V, size_t... kLane>
DETOPS_INLINE V alternate_lanes(V a, V b, std::index_sequence<kLane...>) {
  return shuffle<(2 * kLane + kFirst)...>(a, b);
}

template <class V>
DETOPS_INLINE V even_lanes(V a, V b) {
  return alternate_lanes<0>(a, b, std::make_index_sequence<sizeof(V) / sizeof(a[0])>{});
}

template <class V>
DETOPS_INLINE V odd_lanes(V a, V b) {
  return alternate_lanes<1>(a, b, std::make_index_sequence<sizeof(V) / sizeof(a[0])>{});
}

template <int kHalf, class V, size_t... kLane>
DETOPS_INLINE V interleave(V a, V b, std::index_sequence<kLane...>) {
  constexpr size_t kCount = sizeof...(kLane);
  return shuffle<(kHalf * kCount / 2 + kLane / 2 + kLane % 2 * kCount)...>(a, b);
}

// The lanes of one half of `a`, each followed by the same lane of `b`.
template <int kHalf, class V>
DETOPS_INLINE V interleave(V a, V b) {
  return interleave<kHalf>(a, b, std::make_index_sequence<sizeof(V) / sizeof(a[0])>{});
}

// Sees kCount vectors as one array, and combines adjacent pairs until one vector is left. Given one
// vector per lane, lane i of the result is thus the reduction of vector i.
template <int kCount, class V, class Combine>
DETOPS_INLINE V fold_pairs(const V* vectors, Combine combine) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const V a = fold_pairs<kCount / 2>(vectors, combine);
    const V b = fold_pairs<kCount / 2>(vectors + kCount / 2, combine);
    return combine(even_lanes(a, b), odd_lanes(a, b));
  }
}

// Combines adjacent pairs of lanes until every lane holds the reduction of all.
template <class V, class Combine>
DETOPS_INLINE V fold_lanes(V vector, Combine combine) {
  for (size_t span = sizeof(vector[0]); span < sizeof(V); span *= 2) {
    vector = combine(even_lanes(vector, vector), odd_lanes(vector, vector));
  }
  return vector;
}

// Covers `size` items with calls of `visit(first, count)`, whose count is a constant up to 8. Long
// chains of steps run faster abreast. Short groups go first, where later ones can hide their waits.
template <class Visit>
DETOPS_INLINE void for_each_abreast(int64_t size, Visit visit) {
  if (size & 1) visit(0, std::integral_constant<int, 1>{});
  if (size & 2) visit(size & 1, std::integral_constant<int, 2>{});
  if (size & 4) visit(size & 3, std::integral_constant<int, 4>{});
  for (int64_t first = size & 7; first < size; first += 8)
    visit(first, std::integral_constant<int, 8>{});
}

// For each set of kCount lanes, the eight words of a vector in an order that puts those first.
template <int kCount>
struct PackingOrders {
  constexpr PackingOrders() {
    for (int lanes = 0; lanes < 1 << kCount; ++lanes) {
      for (int word = 0, place = 0; word < 8; ++word) {
        if (lanes >> word * kCount / 8 & 1) words[lanes][place++] = word;
      }
    }
  }

  uint8_t words[1 << kCount][8] = {};
};

// Appends the chosen lanes to `out`, which has room for a whole vector. Returns their number.
template <class E>
DETOPS_INLINE int store_lanes(E* out, Vec<E> vector, uint32_t lanes) {
#ifdef __AVX512F__
  const __m512i all = (__m512i)vector;
  _mm512_storeu_si512(out, sizeof(E) == 4 ? _mm512_maskz_compress_epi32(lanes, all)
                                          : _mm512_maskz_compress_epi64(lanes, all));
  return __builtin_popcount(lanes);
#elif defined(__AVX2__)
  static constexpr PackingOrders<kLanes<E>> kOrders;
  const __m256i order = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)kOrders.words[lanes]));
  store(out, (Vec<E>)_mm256_permutevar8x32_epi32((__m256i)vector, order));
  return __builtin_popcount(lanes);
#else
  int count = 0;
  for (int i = 0; i < kLanes<E>; ++i) {
    out[count] = vector[i];
    count += lanes >> i & 1;
  }
  return count;
#endif
}

}  // namespace detops::cpu::DETOPS_ISA
