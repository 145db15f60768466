// Threads and scratch memory for the CPU kernels.
#pragma once

#include <cstddef>

#include "core/lanes.h"

namespace detops::cpu {

// The caller's threads. The default runs everything on the calling one.
struct Pool {
  int threads = 1;
  // Calls `work(context, i)` on up to `workers` threads, each with its number, and waits for them.
  void (*launch)(int workers, void (*work)(void*, int), void* context) = nullptr;
};

void run_tasks(const Pool& pool, int64_t count, void (*task)(const void*, int64_t), const void*);

// Calls `task(i)` for each i below `count`. Each thread starts on its even share of consecutive
// tasks, and then takes what others have left. Exceptions propagate.
template <class Task>
DETOPS_INLINE void parallel_tasks(const Pool& pool, int64_t count, const Task& task) {
  if (pool.threads == 1 || count <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
  } else {
    const auto call = [](const void* self, int64_t i) { (*static_cast<const Task*>(self))(i); };
    run_tasks(pool, count, call, &task);
  }
}

// Calls `task(begin, end)` on consecutive ranges of `grain` items.
template <class Task>
DETOPS_INLINE void parallel_ranges(const Pool& pool, int64_t count, int64_t grain,
                                   const Task& task) {
  parallel_tasks(pool, ceil_div(count, grain),
                 [&](int64_t i) { task(i * grain, min(count, (i + 1) * grain)); });
}

// Calls `task(image, pool)` for each image. Each thread takes whole images, except that leftovers
// which would idle most threads get all of them in turn: a single image, or a few `large` ones.
template <class Task>
DETOPS_INLINE void for_each_image(const Pool& pool, int64_t count, bool large, const Task& task) {
  const int64_t leftovers = count % pool.threads;
  const int64_t shared = leftovers == 1 || (large && 2 * leftovers <= pool.threads) ? leftovers : 0;
  parallel_tasks(pool, count - shared, [&](int64_t image) { task(image, Pool{}); });
  for (int64_t image = count - shared; image < count; ++image) task(image, pool);
}

// Uninitialised, aligned to a cache line, and followed by a line that vector tails may touch.
void* allocate(size_t bytes);
void release(void* memory);

// Makes the first write to fresh memory far cheaper. Does nothing to small or touched ranges.
void prefer_huge_pages(void* memory, size_t bytes);

// madvise on the huge pages that lie wholly in a range. Returns whether there are any.
bool advise_huge_pages(void* memory, size_t bytes, int advice);

// glibc maps any larger block anew, and unmaps it when it is freed.
constexpr size_t kLargestHeapBlock = (32 << 20) - (128 << 10);

// An owned array of plain values, from `allocate`.
template <class T>
class Buffer {
 public:
  DETOPS_INLINE Buffer() {}
  DETOPS_INLINE explicit Buffer(int64_t size) { reserve(size); }
  DETOPS_INLINE ~Buffer() {
    if (data_) release(data_);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  // Makes room for `size` values. The first `keep` survive.
  DETOPS_INLINE void reserve(int64_t size, int64_t keep = 0) {
    if (data_ && size <= capacity_) return;
    T* grown = static_cast<T*>(allocate(size * sizeof(T)));
    if (data_) {
      __builtin_memcpy(grown, data_, keep * sizeof(T));
      release(data_);
    }
    data_ = grown;
    capacity_ = size;
  }

  DETOPS_INLINE void assign(int64_t size, T value) {
    reserve(size);
    T* values = data_;
    for (int64_t i = 0; i < size; ++i) values[i] = value;
  }

  DETOPS_INLINE int64_t capacity() const { return capacity_; }
  DETOPS_INLINE T* data() const { return data_; }
  DETOPS_INLINE T& operator[](int64_t i) const { return data_[i]; }

 private:
  T* data_ = nullptr;
  int64_t capacity_ = 0;
};

}  // namespace detops::cpu
