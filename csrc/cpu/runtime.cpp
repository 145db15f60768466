#include "cpu/runtime.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <new>

namespace detops::cpu {
namespace {

constexpr uintptr_t kCacheLine = 64;
constexpr uintptr_t kHugePage = 2 << 20;

// Each worker starts on a stretch of its own, the same in every call, and then helps with the
// others. What one step of a kernel leaves in a core's cache is thus mostly what the next needs
// there.
class TaskQueue {
 public:
  TaskQueue(int64_t count, int workers, void (*task)(const void*, int64_t), const void* context)
      : task_(task), context_(context), num_stretches_(min(workers, kMaxStretches)) {
    for (int i = 0; i < num_stretches_; ++i) {
      stretches_[i].next.store(count * i / num_stretches_, std::memory_order_relaxed);
      stretches_[i].end = count * (i + 1) / num_stretches_;
    }
  }

  // torch's pool loses the type and text of an exception, so none may reach it.
  void work(int worker) {
    try {
      for (int i = 0; i < num_stretches_; ++i) drain(stretches_[(worker + i) % num_stretches_]);
    } catch (...) {
      for (int i = 0; i < num_stretches_; ++i) stretches_[i].next = stretches_[i].end;
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  static constexpr int kMaxStretches = 64;

  struct alignas(kCacheLine) Stretch {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void drain(Stretch& stretch) const {
    // A stronger order would hide races between tasks from ThreadSanitizer.
    constexpr auto kOrder = std::memory_order_relaxed;
    while (stretch.next.load(kOrder) < stretch.end) {
      const int64_t i = stretch.next.fetch_add(1, kOrder);
      if (i < stretch.end) task_(context_, i);
    }
  }

  void (*const task_)(const void*, int64_t);
  const void* const context_;
  const int num_stretches_;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
  Stretch stretches_[kMaxStretches];
};

// Stands just before the memory handed out.
struct BlockHeader {
  void* block;
  int size_class;
};

// Each thread keeps a few small blocks, under 3 MiB in all: malloc was a tenth of a small call.
class BlockCache {
 public:
  static constexpr size_t kSmallest = 256;
#ifdef __SANITIZE_ADDRESS__
  static constexpr int kClasses = 0;  // reuse would hide overruns
#else
  static constexpr int kClasses = 11;
#endif

  // Class c holds kSmallest << c bytes.
  static int size_class(size_t bytes) { return 64 - __builtin_clzll(bytes | (kSmallest - 1)) - 8; }

  ~BlockCache() {
    for (int c = 0; c < kClasses; ++c) {
      while (void* memory = take(c)) std::free(static_cast<BlockHeader*>(memory)[-1].block);
    }
  }

  void* take(int c) { return c < kClasses && counts_[c] ? blocks_[c][--counts_[c]] : nullptr; }

  bool put(int c, void* memory) {
    if (c >= kClasses || counts_[c] == (c < kDeepClasses ? kDepth : 2)) return false;
    blocks_[c][counts_[c]++] = memory;
    return true;
  }

 private:
  static constexpr int kDepth = 12, kDeepClasses = 9;
  void* blocks_[kClasses + 1][kDepth];
  int counts_[kClasses + 1] = {};
};

thread_local BlockCache cache;

// glibc keeps freed memory for reuse only up to twice the largest block, under 32 MiB, that it has
// seen freed. A call with several outputs exceeds that, and would fault in all its pages each time.
// Freeing one untouched block moves the limit to where any tensor of that size would.
void let_malloc_reuse_large_blocks() {
#ifdef __GLIBC__
  static std::atomic<bool> done{false};
  if (done.exchange(true, std::memory_order_relaxed)) return;
  void* volatile block = std::malloc(kLargestHeapBlock);
  std::free(block);
#endif
}

}  // namespace

void run_tasks(const Pool& pool, int64_t count, void (*task)(const void*, int64_t),
               const void* context) {
  const int workers = min<int64_t>(pool.threads, count);
  TaskQueue queue(count, workers, task, context);
  pool.launch(
      workers, [](void* shared, int worker) { static_cast<TaskQueue*>(shared)->work(worker); },
      &queue);
  queue.rethrow();
}

void* allocate(size_t bytes) {
  const int size_class = BlockCache::size_class(bytes);
  if (void* memory = cache.take(size_class)) return memory;
  if (size_class < BlockCache::kClasses) bytes = BlockCache::kSmallest << size_class;

  void* block = std::malloc(bytes + sizeof(BlockHeader) + 2 * kCacheLine);
  if (!block) throw std::bad_alloc();
  const uintptr_t earliest = reinterpret_cast<uintptr_t>(block) + sizeof(BlockHeader);
  auto* memory = reinterpret_cast<BlockHeader*>((earliest + kCacheLine - 1) & ~(kCacheLine - 1));
  memory[-1] = {block, size_class};
  prefer_huge_pages(memory, bytes);
  return memory;
}

void release(void* memory) {
  const BlockHeader& header = static_cast<BlockHeader*>(memory)[-1];
  if (!cache.put(header.size_class, memory)) std::free(header.block);
}

bool advise_huge_pages(void* memory, size_t bytes, int advice) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t begin = (start + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (start + bytes) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
  return begin < end;
}

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (advise_huge_pages(memory, bytes, MADV_HUGEPAGE)) let_malloc_reuse_large_blocks();
#endif
}

}  // namespace detops::cpu
