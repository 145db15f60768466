// Moves values between one row for each lane, and one vector for each column.
//
// Rows are read and written in pieces of 16 bytes, so the shuffles stay within such a piece, where
// every instruction set has cheap ones.
#pragma once

#include "cpu/simd.h"

namespace detops::cpu::DETOPS_ISA {

template <class S>
constexpr int kPieceLanes = 16 / sizeof(S);

// A vector from pieces of 16 bytes, of which `address(i)` has the i-th.
template <class S, class Address>
DETOPS_INLINE Vec<S> load_pieces(Address address) {
#ifdef __AVX2__
  const auto piece = [&](int i) {
    return _mm_loadu_ps(reinterpret_cast<const float*>(address(i)));
  };
#endif
#if defined(__AVX512F__)
  __m512 vector = _mm512_castps128_ps512(piece(0));
  vector = _mm512_mask_broadcast_f32x4(vector, 0x00f0, piece(1));
  vector = _mm512_mask_broadcast_f32x4(vector, 0x0f00, piece(2));
  return (Vec<S>)_mm512_mask_broadcast_f32x4(vector, 0xf000, piece(3));
#elif defined(__AVX2__)
  return (Vec<S>)_mm256_set_m128(piece(1), piece(0));
#else
  return load<S>(address(0));
#endif
}

template <class S, class Address>
DETOPS_INLINE void store_pieces(Address address, Vec<S> vector) {
#ifdef __AVX2__
  const auto put = [&](int i, __m128 piece) {
    _mm_storeu_ps(reinterpret_cast<float*>(address(i)), piece);
  };
#endif
#if defined(__AVX512F__)
  put(0, _mm512_maskz_extractf32x4_ps(0xf, (__m512)vector, 0));
  put(1, _mm512_maskz_extractf32x4_ps(0xf, (__m512)vector, 1));
  put(2, _mm512_maskz_extractf32x4_ps(0xf, (__m512)vector, 2));
  put(3, _mm512_maskz_extractf32x4_ps(0xf, (__m512)vector, 3));
#elif defined(__AVX2__)
  put(0, _mm256_castps256_ps128((__m256)vector));
  put(1, _mm256_extractf128_ps((__m256)vector, 1));
#else
  store(address(0), vector);
#endif
}

// Within each piece, the lanes of one half of `a`, each followed by the same lane of `b`.
template <int kHalf, class V, size_t... kLane>
DETOPS_INLINE V interleave_pieces(V a, V b, std::index_sequence<kLane...>) {
  constexpr size_t kCount = sizeof...(kLane), kPiece = kPieceLanes<decltype(a[0])>;
  return shuffle<(kLane / kPiece * kPiece + kHalf * kPiece / 2 + kLane % kPiece / 2 +
                  kLane % 2 * kCount)...>(a, b);
}

// The same piece of kPieceLanes vectors is a square. This transposes each of them.
template <class S>
DETOPS_INLINE void transpose_squares(Vec<S>* vectors) {
  constexpr int kSide = kPieceLanes<S>;
  constexpr auto kAll = std::make_index_sequence<kLanes<S>>{};
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
    Vec<S> mixed[kSide];
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = interleave_pieces<0>(vectors[i], vectors[i + kSide / 2], kAll);
      mixed[2 * i + 1] = interleave_pieces<1>(vectors[i], vectors[i + kSide / 2], kAll);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) vectors[i] = mixed[i];
  }
}

// Calls `visit(c)` with the first column of each piece. The last one overlaps the one before.
template <class S, class Visit>
DETOPS_INLINE void for_each_piece(int64_t length, Visit visit) {
  for (int64_t c = 0; c < length; c += kPieceLanes<S>) visit(min(c, length - kPieceLanes<S>));
}

// Lane i of `columns[c]` becomes `rows[i][c]`.
template <class S>
void rows_to_columns(const S* const* rows, int64_t length, Vec<S>* __restrict columns) {
  constexpr int kSide = kPieceLanes<S>;
  if (length < kSide) {
    for (int64_t c = 0; c < length; ++c) {
      for (int i = 0; i < kLanes<S>; ++i) reinterpret_cast<S*>(columns + c)[i] = rows[i][c];
    }
    return;
  }
  for_each_piece<S>(length, [&](int64_t c) {
    Vec<S> vectors[kSide];
#pragma GCC unroll 4
    for (int k = 0; k < kSide; ++k) {
      vectors[k] = load_pieces<S>([&](int piece) { return rows[piece * kSide + k] + c; });
    }
    transpose_squares<S>(vectors);
    for (int k = 0; k < kSide; ++k) columns[c + k] = vectors[k];
  });
}

// `rows[i][c]` becomes lane i of `column(c)`.
template <class S, class Column>
void columns_to_rows(const Column column, int64_t length, S* const* __restrict rows) {
  constexpr int kSide = kPieceLanes<S>;
  if (length < kSide) {
    for (int64_t c = 0; c < length; ++c) {
      const Vec<S> values = column(c);
      for (int i = 0; i < kLanes<S>; ++i) rows[i][c] = values[i];
    }
    return;
  }
  for_each_piece<S>(length, [&](int64_t c) {
    Vec<S> vectors[kSide];
    for (int k = 0; k < kSide; ++k) vectors[k] = column(c + k);
    transpose_squares<S>(vectors);
#pragma GCC unroll 4
    for (int k = 0; k < kSide; ++k) {
      store_pieces<S>([&](int piece) { return rows[piece * kSide + k] + c; }, vectors[k]);
    }
  });
}

}  // namespace detops::cpu::DETOPS_ISA
