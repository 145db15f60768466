#include "cpu/spare_blocks.h"

#include <sys/mman.h>

#include <atomic>
#include <initializer_list>
#include <utility>

#include "cpu/runtime.h"

namespace detops::cpu {
namespace {

// Stands just before the memory handed out.
struct alignas(64) Block {
  size_t bytes;
};

// There is no lock, so a process may fork at any time.
std::atomic<Block*> spares[2];

// A spare that malloc would have unmapped stays only until the system is short of memory.
void allow_reclaim([[maybe_unused]] Block* block) {
#ifdef MADV_FREE
  if (block->bytes >= kLargestHeapBlock) advise_huge_pages(block + 1, block->bytes, MADV_FREE);
#endif
}

// Frees the oldest spare if there is no room.
void keep(Block* block) {
  for (std::atomic<Block*>& spare : spares) {
    if (block) block = spare.exchange(block);
  }
  if (block) release(block);
}

}  // namespace

void* take_block(size_t bytes) {
  const auto fits = [=](const Block* block) {
    return block && bytes <= block->bytes && block->bytes <= bytes + bytes / 4;
  };
  // Only a block that is out of its slot may be looked at: another thread could free it.
  Block *found = spares[0].exchange(nullptr), *other = spares[1].exchange(nullptr);
  if (!fits(found)) std::swap(found, other);
  if (fits(found)) {
    keep(other);
    return found + 1;
  }
  for (Block* unfit : {found, other}) {
    if (unfit) release(unfit);
  }
  Block* const block = static_cast<Block*>(allocate(sizeof(Block) + bytes));
  block->bytes = bytes;
  return block + 1;
}

void return_block(void* memory) {
  Block* const block = static_cast<Block*>(memory) - 1;
  allow_reclaim(block);
  keep(block);
}

void free_spare_blocks() {
  for (std::atomic<Block*>& spare : spares) {
    if (Block* const block = spare.exchange(nullptr)) release(block);
  }
}

}  // namespace detops::cpu
