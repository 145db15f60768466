// Keeps the memory of the last large outputs, as writing to fresh pages can take ten times as long.
#pragma once

#include <cstddef>

namespace detops::cpu {

// malloc reuses smaller blocks well, and larger ones are too much to keep.
constexpr size_t kSmallestSpareBlock = 4 << 20, kLargestSpareBlock = 256 << 20;

// Uninitialised, and aligned to a cache line. A new block is made only once all spares are freed.
void* take_block(size_t bytes);

// Keeps a block from `take_block` as one of two spares.
void return_block(void* memory);

void free_spare_blocks();

}  // namespace detops::cpu
