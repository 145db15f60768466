// Picks rows of a table, and sorts them by several 64-bit fields.
#pragma once

#include "core/positions.h"
#include "cpu/sort.h"

namespace detops::cpu::DETOPS_ISA {

constexpr int64_t kRowsPerPart = 4096;
constexpr int64_t kMaxParts = 64;

// `count` rows in parts that are worth a task each.
struct Parts {
  DETOPS_INLINE Parts(int64_t count, const Pool& pool, int64_t most = kMaxParts)
      : rows(count),
        size(pool.threads == 1 ? 1
                               : clamp<int64_t>(min(count / kRowsPerPart, most), 1, kMaxParts)) {}
  DETOPS_INLINE int64_t begin(int64_t part) const { return rows * part / size; }
  int64_t rows, size;
};

// Cuts sorted rows into parts, at `cuts[0]` to `cuts[parts.size]`, never between equal values.
template <class Value>
DETOPS_INLINE void cut_between_runs(const Parts& parts, int64_t* cuts, Value value_at) {
  cuts[0] = 0;
  for (int64_t part = 1; part < parts.size; ++part) {
    const uint64_t last = value_at(parts.begin(part) - 1);
    cuts[part] = first_failing(parts.begin(part), parts.rows,
                               [&](int64_t i) { return value_at(i) == last; });
  }
  cuts[parts.size] = parts.rows;
}

struct Extent {
  uint64_t low, high;
  uint64_t varying;  // the bits in which some values differ
  bool ascending;
};

// Stores `field` of the rows [begin, end) in `values`, and compares them with the row before too.
template <class Field>
DETOPS_INLINE Extent read_field(const uint64_t* keys, uint64_t* __restrict values, int64_t begin,
                                int64_t end, const Field field) {
  for (int64_t i = begin; i < end; ++i) values[i] = field(key_index(keys[i]));
  const uint64_t before = field(key_index(keys[max<int64_t>(begin - 1, 0)]));
  uint64_t low = values[begin], high = low, varying = low ^ before, descents = low < before;
  for (int64_t i = begin + 1; i < end; ++i) {
    low = min(low, values[i]);
    high = max(high, values[i]);
    varying |= values[i] ^ before;
    descents += values[i] < values[i - 1];
  }
  return {low, high, varying, descents == 0};
}

// How many of a field's leading bits to sort at once: enough to leave few rows tied.
DETOPS_INLINE int prefix_bits(int64_t count) {
  if (count <= 128 || count >= 1 << 17) return 32;
  return 2 * min(bit_width<uint64_t>(count), kMaxDigitBits);
}

// Whether row `a` may stand before row `b`.
template <class... Fields>
DETOPS_INLINE bool in_order(uint32_t a, uint32_t b, const Fields&... fields) {
  bool ascends = true;
  const auto ties = [&](const auto& field) __attribute__((always_inline)) {
    const uint64_t first = field(a), second = field(b);
    ascends = first <= second;
    return first == second;
  };
  static_cast<void>((ties(fields) && ...));
  return ascends;
}

// Calls `sort(first, size)` on each run of keys with equal upper halves, unless all its neighbours
// `may_stand`. Most do, which is cheaper to see than to sort.
template <class MayStand, class Sort>
DETOPS_INLINE void for_each_unsorted_run(const uint64_t* keys, int64_t begin, int64_t end,
                                         const MayStand may_stand, const Sort& sort) {
  constexpr int64_t kTile = 256;
  const auto tied = [keys](int64_t a, int64_t b) {
    return !((keys[a] ^ keys[b]) >> kKeyIndexBits);
  };
  // Listing the ties first spares a branch that cannot be predicted. `begin` skips what is sorted.
  for (int64_t tile = begin; tile + 1 < end; tile = max(tile + kTile, begin)) {
    uint64_t ties[kTile + kLanes<uint64_t>];
    int64_t count = 0, i = tile;
    const int64_t last = min(tile + kTile, end - 1);
    for (; i + kLanes<uint64_t> <= last; i += kLanes<uint64_t>) {
      const auto difference = (load(keys + i) ^ load(keys + i + 1)) >> kKeyIndexBits;
      count +=
          store_lanes(ties + count, lane_numbers<uint64_t>() + i, lanes_where(difference == 0));
    }
    for (; i < last; ++i) {
      ties[count] = i;
      count += tied(i, i + 1);
    }
    for (int64_t k = 0; k < count; ++k) {
      int64_t first = ties[k], stop = first + 2;
      if (first < begin || may_stand(key_index(keys[first]), key_index(keys[first + 1]))) continue;
      while (first > begin && tied(first - 1, first)) --first;
      while (stop < end && tied(first, stop)) ++stop;
      sort(first, stop - first);
      begin = stop;
    }
  }
}

// Sorts keys whose indices ascend by `field(index)`, ties by the `others` in turn, and what is
// left by index. A key's upper half is scratch, as is `spare`. Each round sorts by the leading bits
// in which the values differ, and only the rows that remain tied go into another.
template <class Field, class... Others>
void sort_rows(uint64_t* keys, uint64_t* spare, int64_t count, const Pool& pool, const Field& field,
               const Others&... others) {
  if (count < 2) return;
  const Parts parts(count, pool);
  Extent extents[kMaxParts];
  if (parts.size == 1) {
    extents[0] = read_field(keys, spare, 0, count, field);
  } else {
    parallel_tasks(pool, parts.size, [&](int64_t part) {
      extents[part] = read_field(keys, spare, parts.begin(part), parts.begin(part + 1), field);
    });
  }
  Extent all = extents[0];
  for (int64_t part = 1; part < parts.size; ++part) {
    const Extent& more = extents[part];
    all = {min(all.low, more.low), max(all.high, more.high), all.varying | more.varying,
           all.ascending && more.ascending};
  }
  if (all.ascending && sizeof...(others) == 0) return;
  if (!all.varying) {
    if constexpr (sizeof...(others) > 0) sort_rows(keys, spare, count, pool, others...);
    return;
  }

  const int constant_bits = lowest_bit(all.varying);
  const int shift = max(constant_bits, bit_width(all.high - all.low) - prefix_bits(count));
  const auto make_keys = [=, low = all.low](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      keys[i] = (spare[i] - low) >> shift << kKeyIndexBits | key_index(keys[i]);
    }
  };
  const auto sort_ties = [&](int64_t begin, int64_t end, const Pool& threads) {
    const auto may_stand = [=](uint32_t a, uint32_t b) { return in_order(a, b, field, others...); };
    for_each_unsorted_run(keys, begin, end, may_stand, [&](int64_t first, int64_t size) {
      if (shift > constant_bits) {
        sort_rows(keys + first, spare + first, size, threads, field, others...);
      } else if constexpr (sizeof...(others) > 0) {
        sort_rows(keys + first, spare + first, size, threads, others...);
      }
    });
  };
  if (parts.size == 1) {
    make_keys(0, count);
  } else {
    parallel_ranges(pool, count, ceil_div(count, parts.size), make_keys);
  }
  if (!all.ascending && sort_keys(keys, spare, count, true, pool) == spare) {
    __builtin_memcpy(keys, spare, count * sizeof(*keys));
  }
  if (shift == constant_bits && sizeof...(others) == 0) return;
  if (parts.size == 1) return sort_ties(0, count, pool);

  // A part that one long run has swollen gets all the threads to itself.
  int64_t cuts[kMaxParts + 1];
  cut_between_runs(parts, cuts, [&](int64_t i) { return keys[i] >> kKeyIndexBits; });
  const int64_t swollen = max(count / pool.threads, 8 * kRowsPerPart);
  parallel_tasks(pool, parts.size, [&](int64_t part) {
    if (cuts[part + 1] - cuts[part] < swollen) sort_ties(cuts[part], cuts[part + 1], Pool{});
  });
  for (int64_t part = 0; part < parts.size; ++part) {
    if (cuts[part + 1] - cuts[part] >= swollen) sort_ties(cuts[part], cuts[part + 1], pool);
  }
}

// The numbers of `count` rows: the `chosen()` ones first, then the rest, both ascending.
class RowOrder {
 public:
  // Also finds the largest `label(row)`, as it is reading the labels anyway.
  template <class Choose, class Label>
  RowOrder(int64_t count, const Pool& pool, const Choose& choose, const Label& label)
      : keys_(count), spare_(count) {
    const Parts parts(count, pool);
    int64_t starts[kMaxParts + 1] = {}, largest[kMaxParts];
    parallel_tasks(pool, parts.size, [&](int64_t part) {
      const Choose is_chosen = choose;
      const Label label_of = label;
      uint64_t* __restrict keys = keys_.data();
      int64_t chosen = 0, top = -1;
      for (int64_t row = parts.begin(part), end = parts.begin(part + 1); row < end; ++row) {
        const bool flag = is_chosen(row);
        keys[row] = uint64_t{!flag} << kKeyIndexBits | row;
        chosen += flag;
        top = max(top, label_of(row));
      }
      starts[part + 1] = chosen;
      largest[part] = top;
    });
    for (int64_t part = 0; part < parts.size; ++part) {
      starts[part + 1] += starts[part];
      largest_label_ = max(largest_label_, largest[part]);
    }
    chosen_ = starts[parts.size];
    if (chosen_ == count) return;
    parallel_tasks(pool, parts.size, [&](int64_t part) {
      int64_t front = starts[part], back = chosen_ + parts.begin(part) - starts[part];
      for (int64_t row = parts.begin(part), end = parts.begin(part + 1); row < end; ++row) {
        const bool left_out = keys_[row] >> kKeyIndexBits;
        spare_[left_out ? back : front] = row;
        back += left_out;
        front += !left_out;
      }
    });
    __builtin_memcpy(keys_.data(), spare_.data(), count * sizeof(uint64_t));
  }

  // Sorts the positions [begin, end), whose rows must ascend.
  template <class... Fields>
  void sort(int64_t begin, int64_t end, const Pool& pool, const Fields&... fields) {
    sort_rows(&keys_[begin], &spare_[begin], end - begin, pool, fields...);
  }

  DETOPS_INLINE int64_t chosen() const { return chosen_; }
  DETOPS_INLINE int64_t largest_label() const { return largest_label_; }
  DETOPS_INLINE uint32_t operator[](int64_t position) const { return key_index(keys_[position]); }

 private:
  Buffer<uint64_t> keys_, spare_;
  int64_t chosen_ = 0, largest_label_ = -1;
};

}  // namespace detops::cpu::DETOPS_ISA
