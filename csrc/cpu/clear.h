// Fills part of a large output with zeros, faster than memset, which sees only the part.
#pragma once

#include "cpu/simd.h"

namespace detops::cpu::DETOPS_ISA {

constexpr int64_t kLineBytes = 64;

// One stream of stores leaves memory idle much of the time. Returns how many lines it cleared.
DETOPS_INLINE int64_t clear_lines_abreast(char* first, int64_t lines) {
  constexpr int kStreams = 8;
  const int64_t pitch = lines / kStreams * kLineBytes;
  for (char* line = first; line < first + pitch; line += kLineBytes) {
#pragma GCC unroll 8
    for (int k = 0; k < kStreams; ++k) {
      for (int i = 0; i < kLineBytes; i += kVectorBytes) store(line + k * pitch + i, Vec<char>{});
    }
    asm volatile("" ::: "memory");  // or the compiler makes a memset of each stream
  }
  return lines / kStreams * kStreams;
}

// Likewise with stores that pass the caches by, which spares fetching each line first.
DETOPS_INLINE int64_t clear_lines_past_caches(char* first, int64_t lines) {
#ifdef __AVX2__
  __m256i* const halves = reinterpret_cast<__m256i*>(first);
  for (int64_t i = 0; i < 2 * lines; ++i) _mm256_stream_si256(halves + i, __m256i{});
  _mm_sfence();
  return lines;
#else
  return clear_lines_abreast(first, lines);
#endif
}

DETOPS_INLINE void clear(char* begin, char* end, int64_t output_bytes) {
  constexpr int64_t kShortestPart = 1 << 12, kBytesWithinCaches = 4 << 20;
  constexpr int64_t kBytesPastCaches = 32 << 20;  // which leave them before they are read
  if (end - begin >= kShortestPart && output_bytes > kBytesWithinCaches) {
    const int64_t head = -reinterpret_cast<uintptr_t>(begin) % kLineBytes;
    __builtin_memset(begin, 0, head);
    begin += head;
    const int64_t lines = (end - begin) / kLineBytes;
    begin += kLineBytes * (output_bytes >= kBytesPastCaches ? clear_lines_past_caches(begin, lines)
                                                            : clear_lines_abreast(begin, lines));
  }
  __builtin_memset(begin, 0, end - begin);
}

}  // namespace detops::cpu::DETOPS_ISA
