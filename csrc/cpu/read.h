// Reads inputs of any type and strides as plain arrays, and prefetches them.
#pragma once

#include <type_traits>

#include "core/view.h"
#include "cpu/simd.h"

namespace detops::cpu::DETOPS_ISA {

// Converts all `count` values if the processor has an instruction for it, and says how many.
DETOPS_INLINE int64_t widen_float16_vectors([[maybe_unused]] const uint16_t* halves,
                                            [[maybe_unused]] int64_t count,
                                            [[maybe_unused]] float* floats) {
  int64_t i = 0;
#ifdef __AVX512F__
  for (; i + 16 <= count; i += 16) {
    store(floats + i,
          _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256((const __m256i*)(halves + i))));
  }
#endif
#ifdef __F16C__
  for (; i + 8 <= count; i += 8) {
    store(floats + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(halves + i))));
  }
  for (; i < count; ++i) floats[i] = _cvtsh_ss(halves[i]);
#endif
  return i;
}

// Asks for the cache lines of items that are `step` bytes apart. They need not exist.
// GCC drops a function or lambda that only prefetches, unless inlining it is forced.
struct Prefetcher {
  const void* start;
  int64_t step;

  DETOPS_INLINE void operator()(int64_t i) const {
    __builtin_prefetch(
        reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(start) + i * step));
  }
};

// How far ahead a loop asks for rows that lie far apart in memory.
constexpr int64_t kPrefetchRows = 32;

DETOPS_INLINE Prefetcher row_prefetcher(const View& view) {
  return {view.data, view.stride[0] * element_bytes(view.dtype)};
}

// `count` elements of `view`, `step` apart, as consecutive values of type S: in place if they
// already are, and otherwise converted into `scratch`.
template <class S>
DETOPS_INLINE const S* read_line(const View& view, int64_t offset, int64_t step, int64_t count,
                                 S* __restrict scratch) {
  int64_t i = 0;
  if (view.dtype == kDTypeOf<S>) {
    const S* values = view.as<S>() + offset;
    if (step == 1) return values;
    if (step == 2) {  // worth a vectorised loop: one class and a background
      for (; i < count; ++i) scratch[i] = values[2 * i];
    }
    for (; i < count; ++i) scratch[i] = values[i * step];
  } else if (step == 1 && view.dtype == DType::kFloat32) {
    for (; i < count; ++i) scratch[i] = view.as<float>()[offset + i];
  } else if (step == 1 && view.dtype == DType::kInt32) {
    for (; i < count; ++i) scratch[i] = view.as<int32_t>()[offset + i];
  } else if (step == 1 && view.dtype == DType::kBFloat16) {
    for (; i < count; ++i) scratch[i] = widen_bfloat16(view.as<uint16_t>()[offset + i]);
  } else if (step == 1 && view.dtype == DType::kFloat16) {
    const uint16_t* halves = view.as<uint16_t>() + offset;
    if constexpr (std::is_same_v<S, float>) i = widen_float16_vectors(halves, count, scratch);
    for (; i < count; ++i) scratch[i] = widen_float16(halves[i]);
  }
  for (; i < count; ++i) scratch[i] = view.at<S>(offset + i * step);
  return scratch;
}

// Likewise `count` boxes, `row_step` apart, whose values are `step` apart.
template <class S>
DETOPS_INLINE const Box<S>* read_boxes(const View& view, int64_t offset, int64_t row_step,
                                       int64_t step, int64_t count, Box<S>* scratch) {
  if (row_step == 4 * step) {
    return reinterpret_cast<const Box<S>*>(read_line(view, offset, step, 4 * count, &scratch->x1));
  }
  for (int64_t i = 0; i < count; ++i) scratch[i] = view.box_at<S>(offset + i * row_step, step);
  return scratch;
}

}  // namespace detops::cpu::DETOPS_ISA
