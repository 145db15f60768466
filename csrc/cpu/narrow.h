// Writes a line of results in a tensor's own floating type.
#pragma once

#include "core/narrow.h"
#include "cpu/simd.h"

namespace detops::cpu::DETOPS_ISA {

// Converts all `count` values if the processor has an instruction for it, and says how many.
DETOPS_INLINE int64_t narrow_float16_vectors([[maybe_unused]] const float* floats,
                                             [[maybe_unused]] int64_t count,
                                             [[maybe_unused]] uint16_t* halves) {
  int64_t i = 0;
#if defined(__AVX512F__)
  for (; i + 16 <= count; i += 16) {
    _mm256_storeu_si256((__m256i*)(halves + i),
                        _mm512_maskz_cvtps_ph(0xffff, load(floats + i), _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__F16C__)
  for (; i + 8 <= count; i += 8) {
    _mm_storeu_si128((__m128i*)(halves + i),
                     _mm256_cvtps_ph(load(floats + i), _MM_FROUND_TO_NEAREST_INT));
  }
#endif
#ifdef __F16C__
  for (; i < count; ++i) halves[i] = _cvtss_sh(floats[i], _MM_FROUND_TO_NEAREST_INT);
#endif
  return i;
}

template <class S>
DETOPS_INLINE void write_line(void* out, DType dtype, const S* values, int64_t count) {
  auto* const halves = static_cast<uint16_t*>(out);
  int64_t done = 0;
  if constexpr (sizeof(S) == 4) {
    if (dtype == DType::kFloat16) done = narrow_float16_vectors(values, count, halves);
  }
  const auto write = [&](auto* __restrict line, auto convert) {
    for (int64_t i = done; i < count; ++i) line[i] = convert(values[i]);
  };
  switch (dtype) {
    case DType::kFloat16: return write(halves, [](S value) { return narrow_to_float16(value); });
    case DType::kBFloat16: return write(halves, [](S value) { return narrow_to_bfloat16(value); });
    case DType::kFloat32: return write(static_cast<float*>(out), [](S value) { return value; });
    default: return write(static_cast<double*>(out), [](S value) { return value; });
  }
}

}  // namespace detops::cpu::DETOPS_ISA
