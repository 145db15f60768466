// Sorts unique unsigned keys of 64 or 128 bits whose low 32 bits are an index.
#pragma once

#include "core/order.h"
#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace detops::cpu::DETOPS_ISA {

// The number of bits up to and including the highest one that is set.
template <class Key>
DETOPS_INLINE int bit_width(Key bits) {
  if constexpr (sizeof(Key) == 16) {
    if (bits >> 64) return 128 - __builtin_clzll(static_cast<uint64_t>(bits >> 64));
  }
  return bits ? 64 - __builtin_clzll(static_cast<uint64_t>(bits)) : 0;
}

template <class Key>
DETOPS_INLINE int lowest_bit(Key bits) {
  return bit_width(bits & -bits) - 1;
}

// The bits in which some of `count` >= 1 values differ.
template <class Key>
DETOPS_INLINE Key varying_bits(const Key* keys, int64_t count) {
  Key varying = 0;
  for (int64_t i = 0; i < count; ++i) varying |= keys[i] ^ keys[0];
  return varying;
}

// The n-th smallest of the values, from n = 1, with its `loose_bits` lowest bits possibly raised.
template <class Bits>
Bits nth_smallest(const Bits* values, int64_t count, int64_t n, int loose_bits) {
  const int width = bit_width(varying_bits(values, count));
  if (width == 0) return values[0];
  Bits bound = values[0] | ~Bits{0} >> (8 * sizeof(Bits) - width);
  for (int bit = width - 1; bit >= loose_bits; --bit) {
    const Bits lower = bound ^ Bits{1} << bit;
    Bits reached = 0;
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) reached += values[i] <= lower;
    if (static_cast<int64_t>(reached) >= n) bound = lower;
  }
  return bound;
}

// Quadratic but free of branches: a key's place is the number of smaller ones.
template <class Key>
void sort_by_counting(const Key* keys, Key* sorted, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    int64_t place = 0;
    for (int64_t j = 0; j < count; ++j) place += keys[j] < keys[i];
    sorted[place] = keys[i];
  }
}

constexpr int kMaxCounted = 10 * kLanes<int32_t>;

// The same by the bits above the index alone, with ties left in order, so 32-bit lanes suffice.
inline void sort_by_counting_high_words(const uint64_t* keys, uint64_t* sorted, int count) {
  using Ints = Vec<int32_t>;
  constexpr int kWidth = kLanes<int32_t>;
  int32_t words[kMaxCounted], places[kMaxCounted];
  // No vector may reach past `count`, where another thread's keys can lie.
  store(words + (count - 1) / kWidth * kWidth, Ints{});
  for (int i = 0; i < count; ++i) {
    words[i] = static_cast<int32_t>(keys[i] >> 32) ^ INT32_MIN;  // AVX2 only compares signed lanes
  }
  for (int first = 0; first < count; first += kWidth) {
    const Ints mine = load(words + first), position = first + lane_numbers<int32_t>();
    const int end = min(first + kWidth, count);
    Ints later = {}, earlier = {};  // keys that stand before mine yet sort later, and the reverse
#pragma GCC unroll 4
    for (int j = 0; j < first; ++j) later -= words[j] > mine;
    for (int j = first; j < end; ++j) {
      later -= (words[j] > mine) & (j < position);
      earlier -= (words[j] < mine) & (j > position);
    }
#pragma GCC unroll 4
    for (int j = end; j < count; ++j) earlier -= words[j] < mine;
    store(places + first, position - later + earlier);
  }
  for (int i = 0; i < count; ++i) sorted[places[i]] = keys[i];
}

constexpr int kMaxDigitBits = 11;
constexpr int64_t kKeysPerSortThread = 16384;

// Calls `visit(key, table[digit]++)` for each key in turn. Keys go in pairs, so that a frequent
// digit waits half as often for its own count.
template <class Key, class Visit>
DETOPS_INLINE void count_digits(const Key* key, const Key* end, int shift, uint32_t mask,
                                uint32_t* __restrict table, Visit visit) {
  const auto digit = [=](Key bits) { return static_cast<uint32_t>(bits >> shift) & mask; };
#pragma GCC unroll 2
  for (; key + 1 < end; key += 2) {
    const Key a = key[0], b = key[1];
    const uint32_t first = table[digit(a)], second = table[digit(b)] + (digit(a) == digit(b));
    table[digit(a)] = first + 1;
    table[digit(b)] = second + 1;
    visit(a, first);
    visit(b, second);
  }
  if (key < end) visit(*key, table[digit(*key)]++);
}

// One stable pass of a radix sort. Each of `parts` threads counts and then moves its own range.
template <class Key>
void sort_by_digit(const Key* keys, Key* sorted, int64_t count, int shift, int bits, int64_t parts,
                   uint32_t* tables, const Pool& pool) {
  const uint32_t mask = (1u << bits) - 1;
  const int64_t part_size = ceil_div(count, parts);
  const auto count_part = [=](int64_t part, auto visit) {
    count_digits(keys + part * part_size, keys + min(count, (part + 1) * part_size), shift, mask,
                 tables + (part << bits), visit);
  };
  parallel_tasks(pool, parts, [=](int64_t part) {
    __builtin_memset(tables + (part << bits), 0, sizeof(uint32_t) << bits);
    count_part(part, [](Key, uint32_t) {});
  });
  uint32_t total = 0;
  if (parts == 1) {
#pragma GCC unroll 8
    for (uint32_t digit = 0; digit <= mask; ++digit) {
      const uint32_t size = tables[digit];
      tables[digit] = total;
      total += size;
    }
  } else {
    for (uint32_t digit = 0; digit <= mask; ++digit) {
      for (int64_t part = 0; part < parts; ++part) {
        const uint32_t size = tables[(part << bits) + digit];
        tables[(part << bits) + digit] = total;
        total += size;
      }
    }
  }
  parallel_tasks(pool, parts, [=](int64_t part) {
    count_part(part, [=](Key key, uint32_t place) { sorted[place] = key; });
  });
}

template <class Key>
Key* sort_keys(Key* keys, Key* spare, int64_t count, bool indices_ascend, const Pool& pool);

// Finishes keys that are in order down to bit `shift`, by sorting each run that is not.
template <class Key>
void sort_runs(Key* keys, Key* spare, int64_t count, int shift, bool indices_ascend,
               const Pool& pool) {
  for (int64_t i = 1; i < count; ++i) {
    if (__builtin_expect(keys[i - 1] < keys[i], true)) continue;
    int64_t begin = i - 1, end = i + 1;
    while (begin > 0 && !((keys[begin - 1] ^ keys[i]) >> shift)) --begin;
    while (end < count && !((keys[end] ^ keys[i]) >> shift)) ++end;
    const Key* sorted = sort_keys(keys + begin, spare + begin, end - begin, indices_ascend, pool);
    for (int64_t j = begin; j < end; ++j) keys[j] = sorted[j - begin];
    i = end;
  }
}

// Sorts ascending, and returns whichever of `keys` and `spare` holds the result. Both are Buffers
// of `count` keys or more. `indices_ascend` promises that ties need no work.
template <class Key>
Key* sort_keys(Key* keys, Key* spare, int64_t count, bool indices_ascend, const Pool& pool) {
  if constexpr (sizeof(Key) == 8) {
    if (count > 8 && count <= kMaxCounted) {
      sort_by_counting_high_words(keys, spare, count);
      if (indices_ascend) return spare;
      if (varying_bits(keys, count) >> kKeyIndexBits) {
        sort_runs(spare, keys, count, kKeyIndexBits, false, pool);
        return spare;
      }
    }
  }
  if (count <= 32) {
    sort_by_counting(keys, spare, count);
    return spare;
  }

  Key field = varying_bits(keys, count);
  const bool unsorted_indices = !indices_ascend && key_index(field);
  const bool only_indices = !(field >> kKeyIndexBits);
  if (indices_ascend || !only_indices) field ^= key_index(field);
  if (!field) return keys;

  // Radix passes take just enough leading bits to tell most keys apart.
  const int count_bits = bit_width<uint64_t>(count), max_bits = min(count_bits - 1, kMaxDigitBits);
  const int enough_bits = round_up(count_bits + 8, max_bits);
  const int lowest = max(lowest_bit(field), bit_width(field) - enough_bits);
  const bool unfinished = lowest > lowest_bit(field) || (unsorted_indices && !only_indices);

  const int64_t parts = clamp<int64_t>(count / kKeysPerSortThread, 1, pool.threads);
  const Buffer<uint32_t> tables(parts << max_bits);
  for (field = field >> lowest << lowest; field;) {
    const int shift = lowest_bit(field), span = bit_width(field) - shift;
    const int bits = ceil_div(span, ceil_div(span, max_bits));
    sort_by_digit(keys, spare, count, shift, bits, parts, tables.data(), pool);
    field ^= field & (((Key{1} << bits) - 1) << shift);
    Key* const sorted = spare;
    spare = keys;
    keys = sorted;
  }
  if (unfinished) sort_runs(keys, spare, count, lowest, indices_ascend, pool);
  return keys;
}

}  // namespace detops::cpu::DETOPS_ISA
