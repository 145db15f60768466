// Fills part of an output with zeros.
#pragma once

#include "cpu/simd.h"

namespace detops::cpu::DETOPS_ISA {

// An output this large leaves the caches before it is read, so its stores may as well pass them by.
// That spares fetching each line first. memset sees only the part, and cannot tell.
constexpr int64_t kBytesPastCaches = 32 << 20;

DETOPS_INLINE void clear(char* begin, char* end, [[maybe_unused]] int64_t output_bytes) {
#ifdef __AVX2__
  constexpr int64_t kLine = 64, kShortestStream = 1 << 12;
  if (output_bytes >= kBytesPastCaches && end - begin >= kShortestStream) {
    const int64_t head = -reinterpret_cast<uintptr_t>(begin) % kLine;
    __builtin_memset(begin, 0, head);
    for (begin += head; end - begin >= kLine; begin += kLine) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(begin), __m256i{});
      _mm256_stream_si256(reinterpret_cast<__m256i*>(begin) + 1, __m256i{});
    }
    _mm_sfence();
  }
#endif
  __builtin_memset(begin, 0, end - begin);
}

}  // namespace detops::cpu::DETOPS_ISA
